// Tensor maps without interleave. A hook gives them the simulator's encoding.

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    IN_CONTEXT();
    SINCE(12000);
    REQUIRE(current_sm() >= 90 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, NOT_SUPPORTED);
    REQUIRE(uintptr_t(map) % 64 == 0 && rank >= 1 && rank <= 5, INVALID_VALUE);
    REQUIRE(type <= CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, INVALID_VALUE);
    REQUIRE(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, INVALID_VALUE);
    const unsigned shared_bits[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 8, 8};
    bool packed = type >= CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B, padded = type > CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B;
    REQUIRE(!packed || (current_sm() >= 100 && dims[0] % 2 == 0), INVALID_VALUE);
    REQUIRE(!padded || (dims[0] % 128 == 0 && box[0] == 128), INVALID_VALUE);
    REQUIRE(!padded || swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || swizzle == CU_TENSOR_MAP_SWIZZLE_128B, INVALID_VALUE);
    REQUIRE(!fill || (type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16 && !packed), INVALID_VALUE);
    unsigned alignment = padded ? 32 : 16, row_bits = box[0] * shared_bits[type];
    REQUIRE(span(CUdeviceptr(address), 1) && uintptr_t(address) % alignment == 0, INVALID_VALUE);
    REQUIRE(row_bits % 128 == 0 && (!swizzle || row_bits / 8 <= 16u << swizzle), INVALID_VALUE);
    for (unsigned i = 0; i < rank; i++) {
        REQUIRE(dims[i] >= 1 && dims[i] <= cuuint64_t(1) << 31, INVALID_VALUE);
        REQUIRE(box[i] >= 1 && box[i] <= 256 && steps[i] >= 1 && steps[i] <= 8, INVALID_VALUE);
        REQUIRE(!i || (strides[i - 1] % alignment == 0 && strides[i - 1] < cuuint64_t(1) << 40), INVALID_VALUE);
    }
    stand_in.encode(map, type, rank, address, dims, strides, box, steps, swizzle, fill);
    return CUDA_SUCCESS;
}
