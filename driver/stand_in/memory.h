// Device and pinned memory, and copies. Nothing here waits: memory freed too early faults the work that uses it.

struct Allocation {
    CUcontext context;
    size_t size;
    std::unique_ptr<char[]> bytes;
};

// Device addresses need more than 32 bits and are no host addresses, so a loader that confuses them fails.
enum { WINDOW_BITS = 40 };
static auto &allocations = *new std::map<CUdeviceptr, Allocation>;
static auto &pinned = *new std::map<void *, std::unique_ptr<char[]>>;
static CUdeviceptr last_window = 1 << 16;

static Allocation *allocation_at(CUdeviceptr address) {
    auto found = allocations.find(address >> WINDOW_BITS);
    return found == allocations.end() ? nullptr : &found->second;
}

static char *span(CUdeviceptr address, size_t size) {
    Allocation *allocation = allocation_at(address);
    size_t offset = address % (CUdeviceptr(1) << WINDOW_BITS);
    return allocation && offset + size <= allocation->size ? allocation->bytes.get() + offset : nullptr;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT();
    *free = *total = stand_in.free_bytes;
    for (auto &entry : allocations) *total += entry.second.size;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT();
    TRY(outside_capture());
    REQUIRE(size > 0, INVALID_VALUE);
    REQUIRE(size <= stand_in.free_bytes, OUT_OF_MEMORY);
    char *bytes = new char[size + 128];  // The simulator reads whole lines.
    memset(bytes, 0xA5, size);
    allocations[++last_window] = {current(), size, std::unique_ptr<char[]>(bytes)};
    stand_in.free_bytes -= size, stand_in.live++;
    *address = last_window << WINDOW_BITS;
    if (stand_in.map) stand_in.map(*address, bytes, size);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT();
    TRY(outside_capture());
    Allocation *allocation = allocation_at(address);
    REQUIRE(allocation && span(address, 0) == allocation->bytes.get(), INVALID_VALUE);
    if (stand_in.map) stand_in.map(address, nullptr, 0);
    stand_in.free_bytes += allocation->size, stand_in.live--;
    allocations.erase(address >> WINDOW_BITS);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT();
    TRY(outside_capture());
    REQUIRE(size > 0 && flags < 8, INVALID_VALUE);
    REQUIRE(size <= size_t(1) << 30, OUT_OF_MEMORY);
    char *bytes = new char[size];
    pinned[*address = memset(bytes, 0xA5, size)].reset(bytes);
    stand_in.live++;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
    IN_CONTEXT();
    TRY(outside_capture());
    REQUIRE(pinned.erase(address), INVALID_VALUE);
    stand_in.live--;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    INITIALISED();
    REQUIRE(span(address, 1) && attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
    *(int *)value = gpu_of(allocation_at(address)->context);
    return CUDA_SUCCESS;
}

// `ends` finds the two ends, once when the copy is asked for and again when it runs.
template <class Ends> static CUresult copy(const std::shared_ptr<Stream> &stream, size_t size, Ends ends) {
    REQUIRE(ends().first && ends().second, INVALID_VALUE);
    return enqueue(stream, [=] {
        REQUIRE(ends().first && ends().second, ILLEGAL_ADDRESS);
        memmove(ends().first, ends().second, size);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream on) {
    ON_STREAM(on);
    return copy(stream, size, [=] { return std::pair(span(to, size), from); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream on) {
    ON_STREAM(on);
    return copy(stream, size, [=] { return std::pair(to, span(from, size)); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream on) {
    ON_STREAM(on);
    return copy(stream, size, [=] { return std::pair(span(to, size), span(from, size)); });
}

template <class Word>
static CUresult fill(const std::shared_ptr<Stream> &stream, CUdeviceptr to, Word word, size_t count) {
    REQUIRE(span(to, count * sizeof word) && to % sizeof word == 0, INVALID_VALUE);
    return enqueue(stream, [=] {
        REQUIRE(span(to, 0), ILLEGAL_ADDRESS);
        std::fill_n((Word *)span(to, 0), count, word);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t count, CUstream on) {
    ON_STREAM(on);
    return fill(stream, to, byte, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream on) {
    ON_STREAM(on);
    return fill(stream, to, word, count);
}
