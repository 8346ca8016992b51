// Running one of CuTe's atoms on plain row-major matrices. Which thread holds what comes from CuTe's layouts alone.
#include <cute/tensor.hpp>

using namespace cute;
using Bytes = unsigned char *;

// Calls visit(bit of the registers, bit of the matrix, width) for each piece of a thread's fragment.
template <class Layout, int Bits, class Visit> __device__ void pieces(int thread, int rows, int columns, Visit visit) {
    constexpr int values = size<1>(Layout{}), width = Bits < values ? 1 : Bits / values < 8 ? Bits / values : 8;
#pragma unroll 1
    for (int bit = 0; bit < Bits; bit += width) {
        int value = bit * values / Bits, at = Layout{}(thread, value);
        visit(bit, (at % rows * columns + at / rows) * Bits / values + bit - value * Bits / values, width);
    }
}

template <class Layout, class Registers> __device__ void gather(Registers &registers, Bytes matrix, int thread, int rows, int columns) {
    unsigned char held[sizeof registers] = {};
    pieces<Layout, 8 * sizeof registers>(thread, rows, columns, [&](int to, int from, int width) {
        held[to / 8] |= (matrix[from / 8] >> from % 8 & (1 << width) - 1) << to % 8;
    });
    memcpy(&registers, held, sizeof held);
}

template <class Layout, class Registers> __device__ void scatter(Registers &registers, Bytes matrix, int thread, int rows, int columns) {
    unsigned char held[sizeof registers];
    memcpy(held, &registers, sizeof held);
    pieces<Layout, 8 * sizeof registers>(thread, rows, columns, [&](int from, int to, int) { matrix[to / 8] = held[from / 8]; });
}

template <class Array> constexpr auto each = make_int_sequence<extent<Array>::value>{};

template <class Op, bool Sparse, bool Scaled> __device__ void multiply(Bytes c, Bytes a, Bytes b, Bytes e, Bytes sa, Bytes sb) {
    using Traits = MMA_Traits<Op>;
    constexpr int m = size<0>(typename Traits::Shape_MNK{}), n = size<1>(typename Traits::Shape_MNK{}), k = size<2>(typename Traits::Shape_MNK{});
    int t = threadIdx.x;
    if constexpr (size(typename Traits::ThrID{}) == 8) {  // Each quarter of the warp has a product of its own.
        int quarter = t / 4 % 4;
        t = t % 4 + t / 16 * 4, a += quarter * 64, b += quarter * 64, c += quarter * 8 * sizeof(typename Op::CRegisters);
    }
    typename Op::ARegisters ra;
    typename Op::BRegisters rb;
    typename Op::CRegisters rc;
    typename Op::DRegisters rd;
    gather<typename Traits::ALayout>(ra, a, t, m, k);
    gather<typename Traits::BLayout>(rb, b, t, n, k);
    gather<typename Traits::CLayout>(rc, c, t, m, n);
    auto call = [&](auto... more) {
        auto fma = [&](auto &&...registers) { Op::fma(registers..., more...); };
        detail::explode(fma, rd, each<decltype(rd)>, ra, each<decltype(ra)>, rb, each<decltype(rb)>, rc, each<decltype(rc)>);
    };
    unsigned metadata;
    if constexpr (Sparse) gather<typename Traits::ELayout>(metadata, e, t, m, k);
    if constexpr (Scaled) {
        typename Op::SFARegisters scale_a, scale_b;
        gather<typename Traits::SFALayout>(scale_a, sa, t, m, size<1>(typename Traits::SFALayout{}));
        gather<typename Traits::SFBLayout>(scale_b, sb, t, n, size<1>(typename Traits::SFBLayout{}));
        if constexpr (Sparse) call(metadata, scale_a[0], scale_b[0]);
        else call(scale_a[0], scale_b[0]);
    } else if constexpr (Sparse) call(metadata);
    else call();
    scatter<typename Traits::CLayout>(rd, c, t, m, n);
}

// A sparse wgmma with A in registers, and B of 8 rows of 64 bytes.
template <class Op, class Atom> __device__ void warpgroup_multiply(Bytes c, Bytes a, Bytes b, Bytes e, Bytes, Bytes) {
    using Traits = MMA_Traits<Op>;
    constexpr int k = size<2>(typename Traits::Shape_MNK{});
    __shared__ alignas(1024) uint8_t stage[512];
    auto tile = make_tensor(make_smem_ptr(stage), tile_to_shape(Atom{}, Shape<_8, _64>{}));
    for (int i = threadIdx.x; i < 512; i += 128) tile(i / 64, i % 64) = b[i];
    __syncthreads();
    typename Op::ARegisters ra;
    typename Op::CRegisters rc;
    unsigned metadata;
    gather<typename Traits::ALayout>(ra, a, threadIdx.x, 64, k);
    gather<typename Traits::ELayout>(metadata, e, threadIdx.x, 64, k);
    gather<typename Traits::CLayout>(rc, c, threadIdx.x, 64, 8);
    asm volatile("fence.proxy.async;");
    warpgroup_arrive();
    Op::fma(ra[0], ra[1], ra[2], ra[3], SM90::GMMA::make_gmma_desc<GMMA::Major::K>(tile), rc[0], rc[1], rc[2], rc[3], metadata);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    scatter<typename Traits::CLayout>(rc, c, threadIdx.x, 64, 8);
}

// `out` gets the bytes of `in` in their order, if the simulator moves them as CuTe says.
template <class Op, bool Loads> __device__ void copy_matrices(Bytes out, Bytes in) {
    using Traits = Copy_Traits<Op>;
    using Rows = conditional_t<Loads, typename Traits::SrcLayout, typename Traits::DstLayout>;
    using Held = conditional_t<Loads, typename Traits::DstLayout, typename Traits::SrcLayout>;
    __shared__ uint128_t rows[32];
    conditional_t<Loads, typename Op::DRegisters, typename Op::SRegisters> registers;
    int t = threadIdx.x;
    uint128_t &row = rows[31 - Rows{}(t, 0) / 128];
    if constexpr (Loads) {
        row = ((uint128_t *)in)[Rows{}(t, 0) / 128];
        __syncwarp();
        detail::explode(Op::copy, &row, seq<0>{}, registers, each<decltype(registers)>);
        scatter<Held>(registers, out, t, 1, 0);
    } else {
        gather<Held>(registers, in, t, 1, 0);
        detail::explode(Op::copy, registers, each<decltype(registers)>, &row, seq<0>{});
        __syncwarp();
        ((uint128_t *)out)[Rows{}(t, 0) / 128] = row;
    }
}
