// Launches. As on a GPU, a kernel's fault is not the launch's result: every later call returns it.

static CUresult check_shape(const Function &function, Grid &shape) {
    const KernelInfo &info = function.info;
    const unsigned most_blocks[] = {0x7FFFFFFF, 65535, 65535}, most_threads[] = {1024, 1024, 64};
    unsigned threads = 1, cluster = 1;
    for (int axis = 0; axis < 3; axis++) {
        REQUIRE(shape.grid[axis] && shape.grid[axis] <= most_blocks[axis], INVALID_VALUE);
        REQUIRE(shape.block[axis] && shape.block[axis] <= most_threads[axis], INVALID_VALUE);
        REQUIRE(!info.block[axis] || unsigned(info.block[axis]) == shape.block[axis], INVALID_VALUE);
        unsigned &size = shape.cluster[axis], required = unsigned(info.cluster[axis]);
        REQUIRE(!size || !required || size == required, INVALID_CLUSTER_SIZE);
        size = std::max({size, required, 1u});
        REQUIRE(shape.grid[axis] % size == 0, INVALID_CLUSTER_SIZE);
        threads *= shape.block[axis], cluster *= size;
    }
    REQUIRE(threads <= 1024 && shape.shared <= unsigned(function.max_dynamic_shared), INVALID_VALUE);
    REQUIRE(threads <= unsigned(info.max_threads), LAUNCH_OUT_OF_RESOURCES);
    REQUIRE(cluster <= 8, INVALID_CLUSTER_SIZE);
    return CUDA_SUCCESS;
}

static CUresult launch(const std::shared_ptr<Stream> &stream, CUfunction handle, Grid shape, void **params,
                       void **extra) {
    FIND(Function, function, handle);
    TRY(check_shape(*function, shape));
    REQUIRE(!extra && (params || !function->info.params), INVALID_VALUE);
    if (stand_in.idle) return CUDA_SUCCESS;
    std::string arguments;
    for (int i = 0; i < function->info.params; i++)
        arguments.append((char *)params[i], size_t(function->info.sizes[i]));
    return enqueue(stream, [=] {
        REQUIRE(find<Function>(handle), ILLEGAL_INSTRUCTION);  // Its module has been unloaded.
        return stand_in.run(function->module, function->index, &shape, arguments.data());
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream on, void **params, void **extra) {
    ON_STREAM(on);
    return launch(stream, function, {{gx, gy, gz}, {bx, by, bz}, {}, shared}, params, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
    ON_STREAM(config->hStream);
    Grid shape{{config->gridDimX, config->gridDimY, config->gridDimZ},
               {config->blockDimX, config->blockDimY, config->blockDimZ},
               {},
               config->sharedMemBytes};
    for (unsigned i = 0; i < config->numAttrs; i++) {
        auto &[id, padding, value] = config->attrs[i];
        REQUIRE(current_sm() >= 90, NOT_SUPPORTED);
        if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
            shape.dependent = unsigned(value.programmaticStreamSerializationAllowed);
        } else {
            REQUIRE(id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, INVALID_VALUE);
            shape.cluster[0] = value.clusterDim.x, shape.cluster[1] = value.clusterDim.y;
            shape.cluster[2] = value.clusterDim.z;
        }
    }
    return launch(stream, function, shape, params, extra);
}
