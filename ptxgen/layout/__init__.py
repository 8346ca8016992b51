"""Layouts and swizzles, in CuTe's terms. They are pure values that map numbers, arrays or registers alike."""
