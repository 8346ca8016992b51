// Modules, libraries and their functions.

struct Function : Object {
    uintptr_t module;
    int index, max_dynamic_shared, carveout = -1;
    KernelInfo info;
};

struct Module : Object {
    std::vector<CUfunction> functions;
};

// Copy a log into the buffer that the options name, and put its length in the slot that held the buffer's size.
static void write_log(const char *log, CUjit_option buffer_key, CUjit_option size_key, unsigned count,
                      const CUjit_option *keys, void **values) {
    char *buffer = nullptr;
    for (unsigned i = 0; i < count; i++)
        if (keys[i] == buffer_key) buffer = (char *)values[i];
    for (unsigned i = 0; i < count; i++)
        if (keys[i] == size_key && buffer) {
            snprintf(buffer, unsigned(uintptr_t(values[i])), "%s", log);
            values[i] = (void *)strlen(buffer);
        }
}

CUresult cuModuleLoadDataEx(CUmodule *handle, const void *image, unsigned count, CUjit_option *keys, void **values) {
    IN_CONTEXT();
    TRY(outside_capture());
    REQUIRE(stand_in.compile, JIT_COMPILER_NOT_FOUND);
    char log[4096] = "";
    auto module = create<Module>(handle);
    if (CUresult status = stand_in.compile(image, current_sm(), uintptr_t(*handle), log, sizeof log)) {
        write_log(log, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, count, keys, values);
        destroy(*handle);
        return status;
    }
    write_log(log, CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, count, keys, values);
    KernelInfo info;
    for (int index = 0; stand_in.describe(uintptr_t(*handle), index, &info); index++) {
        auto function = create<Function>(&module->functions.emplace_back());
        function->module = uintptr_t(*handle), function->index = index, function->info = info;
        function->max_dynamic_shared = std::max(0, (48 << 10) - info.static_shared);
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) {
    IN_CONTEXT();
    TRY(outside_capture());
    FIND(Module, module, handle);
    for (CUfunction function : module->functions) destroy(function);
    return destroy(handle);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    IN_CONTEXT();
    TRY(outside_capture());  // The driver may load it only now.
    FIND(Module, module, handle);
    for (CUfunction candidate : module->functions)
        if (!strcmp(find<Function>(candidate)->info.name, name)) return *function = candidate, CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule handle) {
    IN_CONTEXT();
    SINCE(12040);
    FIND(Module, module, handle);
    *count = unsigned(module->functions.size());
    return CUDA_SUCCESS;
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned count, CUmodule handle) {
    IN_CONTEXT();
    SINCE(12040);
    FIND(Module, module, handle);
    REQUIRE(count <= module->functions.size(), INVALID_VALUE);
    std::copy_n(module->functions.begin(), count, functions);
    return CUDA_SUCCESS;
}

// cuda.core loads libraries. Here a library is a module of the current context, and a kernel is its function.
CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *keys, void **values, unsigned count,
                           CUlibraryOption *, void **, unsigned) {
    return cuModuleLoadDataEx((CUmodule *)library, image, count, keys, values);
}

CUresult cuLibraryUnload(CUlibrary library) { return cuModuleUnload(CUmodule(library)); }

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    return cuModuleGetFunction((CUfunction *)kernel, CUmodule(library), name);
}

CUresult cuFuncGetName(const char **name, CUfunction handle) {
    IN_CONTEXT();
    SINCE(12030);
    FIND(Function, function, handle);
    *name = function->info.name;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *offset, size_t *size) {
    IN_CONTEXT();
    SINCE(12040);
    FIND(Function, function, handle);
    REQUIRE(index < size_t(function->info.params), INVALID_VALUE);
    *offset = 0;
    for (size_t i = 0; i < index; i++) *offset += size_t(function->info.sizes[i] + 7) / 8 * 8;
    if (size) *size = size_t(function->info.sizes[index]);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    IN_CONTEXT();
    FIND(Function, function, handle);
    auto &info = function->info;
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = info.max_threads; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = info.static_shared; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = info.local_bytes; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = info.registers; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = function->max_dynamic_shared; break;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: *value = function->carveout; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    IN_CONTEXT();
    FIND(Function, function, handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        REQUIRE(value >= -1 && value <= 100, INVALID_VALUE);
        function->carveout = value;
        return CUDA_SUCCESS;
    }
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(value >= 0 && value + function->info.static_shared <= chip(current_sm()).shared_per_block(), INVALID_VALUE);
    function->max_dynamic_shared = value;
    return CUDA_SUCCESS;
}

// By NVIDIA's own calculator.
static int resident_blocks(const Function &function, int threads, size_t shared) {
    Chip facts = chip(current_sm());
    cudaOccDeviceProp device;
    device.computeMajor = facts.sm / 10, device.computeMinor = facts.sm % 10;
    device.maxThreadsPerBlock = 1024, device.maxThreadsPerMultiprocessor = facts.threads_per_sm;
    device.regsPerBlock = device.regsPerMultiprocessor = 64 << 10, device.warpSize = 32, device.numSms = 1;
    device.sharedMemPerBlock = 48 << 10, device.sharedMemPerMultiprocessor = size_t(facts.shared_per_sm);
    device.sharedMemPerBlockOptin = size_t(facts.shared_per_block());
    device.reservedSharedMemPerBlock = size_t(facts.reserved());
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = function.info.max_threads, kernel.numRegs = function.info.registers;
    kernel.sharedSizeBytes = size_t(function.info.static_shared), kernel.numBlockBarriers = 1;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.maxDynamicSharedSizeBytes = size_t(function.max_dynamic_shared);
    cudaOccDeviceState state;
    state.carveoutConfig = function.carveout;
    cudaOccResult result;
    bool failed = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared);
    return failed ? -1 : result.activeBlocksPerMultiprocessor;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction handle, int threads, size_t shared) {
    IN_CONTEXT();
    FIND(Function, function, handle);
    REQUIRE((*blocks = resident_blocks(*function, threads, shared)) >= 0, INVALID_VALUE);
    return CUDA_SUCCESS;
}
