// Starting up, devices and their primary contexts.

struct Chip {
    int sm, shared_per_sm, threads_per_sm;
    int reserved() const { return sm >= 80 ? 1024 : 0; }
    int shared_per_block() const { return shared_per_sm - reserved(); }
};

static Chip chip(int sm) {
    if (sm < 80) return {sm, 64 << 10, 1024};
    if (sm == 80 || sm == 87) return {sm, 164 << 10, sm == 80 ? 2048 : 1536};
    if (sm < 90 || sm >= 120) return {sm, 100 << 10, 1536};
    return {sm, 228 << 10, sm == 107 ? 1024 : sm == 110 ? 1536 : 2048};
}

CUresult cuInit(unsigned flags) {
    COUNTED();
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(stand_in.gpus > 0, NO_DEVICE);
    REQUIRE(!initialised_in || initialised_in == getpid(), NOT_INITIALIZED);
    initialised_in = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    COUNTED();
    *version = stand_in.version;
    return CUDA_SUCCESS;
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// A name stands for its latest form, but two got theirs in CUDA 13. cuda.core wants every name to be there.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *result) {
    Dl_info self;
    dladdr((void *)&chip, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    std::string bare = name;
    bool first_form = version < 13000 && (bare == "cuCtxSynchronize" || bare == "cuCtxGetDevice");
    *function = first_form ? nullptr : dlsym(library, (bare + "_v2").c_str());
    if (!*function) *function = dlsym(library, name);
    if (!*function) *function = (void *)&unsupported;
    if (result) *result = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(code) \
    if (status == CUDA_ERROR_##code) *name = "CUDA_ERROR_" #code;
    *name = nullptr;
    NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(NO_DEVICE) NAME(INVALID_IMAGE)
    NAME(INVALID_CONTEXT) NAME(NO_BINARY_FOR_GPU) NAME(INVALID_PTX) NAME(UNSUPPORTED_PTX_VERSION) NAME(INVALID_HANDLE)
    NAME(NOT_FOUND) NAME(NOT_READY) NAME(ILLEGAL_ADDRESS) NAME(LAUNCH_OUT_OF_RESOURCES) NAME(NOT_SUPPORTED)
    NAME(STREAM_CAPTURE_UNSUPPORTED) NAME(STREAM_CAPTURE_INVALIDATED) NAME(STREAM_CAPTURE_UNJOINED)
    NAME(STREAM_CAPTURE_ISOLATION) NAME(STREAM_CAPTURE_IMPLICIT) NAME(CAPTURED_EVENT) NAME(UNKNOWN)
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char **text) { return cuGetErrorName(status, text); }

CUresult cuDeviceGetCount(int *count) {
    INITIALISED();
    *count = stand_in.gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ON_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ON_DEVICE(device);
    snprintf(name, size_t(length), "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ON_DEVICE(device);
    int sm = stand_in.sm[device];
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = sm / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = sm % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 4; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 1 << 20; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = chip(sm).shared_per_block(); break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ON_DEVICE(device);
    (*context = contexts + device)->retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ON_DEVICE(device);
    REQUIRE(contexts[device].retained, INVALID_CONTEXT);
    contexts[device].retained--;
    return CUDA_SUCCESS;
}

// It takes no lock, since callers may hold Python's while a hook waits for that.
CUresult cuCtxGetCurrent(CUcontext *context) {
    COUNTED();
    REQUIRE(initialised_in, NOT_INITIALIZED);
    *context = current();
    return CUDA_SUCCESS;
}

static bool is_retained(CUcontext context) {
    return context >= contexts && context < contexts + stand_in.gpus && context->retained;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    INITIALISED();
    REQUIRE(is_retained(context), INVALID_CONTEXT);
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    INITIALISED();
    REQUIRE(current(), INVALID_CONTEXT);
    if (context) *context = current();
    stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    INITIALISED();
    REQUIRE(!context || is_retained(context), INVALID_CONTEXT);
    if (current()) stack.pop_back();
    if (context) stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    IN_CONTEXT();
    *device = gpu_of(current());
    return CUDA_SUCCESS;
}
