// Ordinary kernels. The first argument of each is its result.
#include <assert.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>
#include <stdio.h>

namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void
#define T threadIdx.x
#define I (blockIdx.x * blockDim.x + threadIdx.x)
constexpr unsigned ALL = ~0u;

KERNEL tree_sum(int *out, const int *x, int n) {
    extern __shared__ int sums[];
    sums[T] = I < n ? x[I] : 0;
    for (int half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (T < half) sums[T] += sums[T + half];
    }
    if (T == 0) atomicAdd(out, sums[0]);
}

KERNEL digit_sums(int *out, const int *x) {
    __shared__ int partial[4];
    int sum = 0;
    for (int v = x[I]; v != 0; v /= 7) sum += abs(v % 7);
    for (int d = 16; d > 0; d /= 2) sum += __shfl_down_sync(ALL, sum, d);
    if (T % 32 == 0) partial[T / 32] = sum;
    __syncthreads();
    if (T == 0) out[blockIdx.x] = partial[0] + partial[1] + partial[2] + partial[3];
}

__device__ unsigned finished;
KERNEL last_block_sum(int *out, int *partial, const int *x) {
    __shared__ bool last;
    int sum = __reduce_add_sync(ALL, x[I]);
    if (T == 0) {
        partial[blockIdx.x] = sum;
        __threadfence();
        last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
    }
    __syncthreads();
    if (last && T == 0) {
        __threadfence();
        int total = 0;
        for (int b = 0; b < gridDim.x; b++) total += partial[b];
        *out = total;
    }
}

KERNEL tile_max(float *out, const float *x) {
    auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    float top = cg::reduce(tile, x[I], cg::greater<float>());
    if (tile.thread_rank() == 0) out[I / 8] = top;
}

KERNEL cas_max(float *out, const float *x) {
    int *word = (int *)out + I % 3, seen = *word, assumed;
    do {
        assumed = seen;
        seen = atomicCAS(word, assumed, __float_as_int(fmaxf(x[I], __int_as_float(assumed))));
    } while (seen != assumed);
}

KERNEL locked_sum(int *out, int *lock, const int *x) {
    if (T % 8) return;
    while (atomicCAS(lock, 0, 1)) __nanosleep(8);
    __threadfence();
    *out += x[I];
    __threadfence();
    atomicExch(lock, 0);
}

KERNEL cub_scan(int *out, const int *x) {
    using Scan = cub::BlockScan<int, 96>;
    __shared__ Scan::TempStorage storage;
    int items[2] = {x[2 * I], x[2 * I + 1]};
    Scan(storage).InclusiveSum(items, items);
    ((int2 *)out)[I] = {items[0], items[1]};
}

// Each block waits for the one after it.
KERNEL chained_scan(int *out, volatile int *ready, const int *x) {
    int value = x[I];
    for (int d = 1; d < 32; d *= 2) {
        int above = __shfl_down_sync(ALL, value, d);
        if (T + d < 32) value += above;
    }
    if (blockIdx.x + 1 < gridDim.x) {
        while (!ready[blockIdx.x + 1]) {}
        __threadfence();
        value += out[32 * blockIdx.x + 32];
    }
    out[I] = value;
    __threadfence();
    __syncwarp();
    if (T == 0) ready[blockIdx.x] = 1;
}

KERNEL compact(int *out, unsigned *count, const int *x) {
    if (x[I] <= 0) return;
    unsigned here = __activemask(), leader = __ffs(here) - 1, start;
    if (T % 32 == leader) start = atomicAdd(count, __popc(here));
    out[__shfl_sync(here, start, leader) + __popc(here & ((1u << T % 32) - 1))] = x[I];
}

KERNEL bitonic_sort(float *x) {
    __shared__ float v[128];
    v[T] = x[I];
    for (int size = 2; size <= 128; size *= 2)
        for (int step = size / 2; step; step /= 2) {
            __syncthreads();
            int other = T ^ step;
            if (other > T && (v[T] > v[other]) == !(T & size)) {
                float kept = v[T];
                v[T] = v[other], v[other] = kept;
            }
        }
    __syncthreads();
    x[I] = v[T];
}

KERNEL radix_sort(int *x) {
    using Sort = cub::BlockRadixSort<int, 64, 3>;
    __shared__ Sort::TempStorage storage;
    int keys[3] = {x[3 * I], x[3 * I + 1], x[3 * I + 2]};
    Sort(storage).Sort(keys);
    for (int j = 0; j < 3; j++) x[3 * I + j] = keys[j];
}

KERNEL insertion_sort(short *x, int n) {
    short v[16];
    for (int i = 0; i < n; i++) {
        int j = i;
        for (; j && v[j - 1] > x[I * n + i]; j--) v[j] = v[j - 1];
        v[j] = x[I * n + i];
    }
    for (int i = 0; i < n; i++) x[I * n + i] = v[i];
}

KERNEL histogram(unsigned long long *out, const unsigned char *x, int n) {
    __shared__ unsigned bins[256];
    for (int b = T; b < 256; b += blockDim.x) bins[b] = 0;
    __syncthreads();
    for (int i = I; i < n; i += gridDim.x * blockDim.x) atomicAdd(bins + x[i], 1);
    __syncthreads();
    for (int b = T; b < 256; b += blockDim.x) atomicAdd(out + b, bins[b]);
}

KERNEL match_histogram(__half2 *out, const int *x) {
    unsigned peers = __match_any_sync(ALL, x[I]);
    if (T % 32 == 31 - __clz(peers)) atomicAdd(out + x[I], __floats2half2_rn(__popc(peers), 1));
}

KERNEL votes(int4 *out, const int *x) {
    bool odd = x[I] & 1;
    int count = __syncthreads_count(odd), every = __syncthreads_and(odd), some = __syncthreads_or(x[I] == 7);
    int neighbour;
    if (odd) neighbour = __shfl_xor_sync(ALL, x[I], 1) + 1;
    else neighbour = __shfl_xor_sync(ALL, -x[I], 1);
    out[I] = {count, 2 * every + some, (int)__ballot_sync(ALL, odd), neighbour};
}

KERNEL softmax(float *out, const float *x, int n) {
    x += blockIdx.x * n, out += blockIdx.x * n;
    float top = -INFINITY, sum = 0;
    for (int i = T; i < n; i += 32) top = fmaxf(top, x[i]);
    for (int d = 16; d; d /= 2) top = fmaxf(top, __shfl_xor_sync(ALL, top, d));
    for (int i = T; i < n; i += 32) sum += expf(x[i] - top);
    for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(ALL, sum, d);
    for (int i = T; i < n; i += 32) out[i] = expf(x[i] - top) / sum;
}

template <class F> __device__ void functions(F *out, F x) {
    F all[] = {sin(x), tan(x), log1p(fabs(x)), erf(x), pow(fabs(x), F(0.3)), atan2(x, F(2)), cbrt(x), fmod(x, F(3)), tanh(x), rint(x)};
    for (int j = 0; j < 10; j++) out[10 * I + j] = all[j];
}
KERNEL float_math(float *out, const float *x) { functions(out, x[I]); }
KERNEL double_math(double *out, const double *x) { functions(out, x[I]); }

KERNEL divide(long long *out, const long long *a, const long long *b) {
    long long x = a[I], y = b[I], *o = out + 6 * I;
    o[0] = x / y, o[1] = x % y, o[2] = (unsigned long long)x / 1000003, o[3] = x / -37;
    o[4] = (int)x / (short)(y | 1), o[5] = (unsigned)x % (unsigned char)(y | 1);
}

KERNEL wide_product(unsigned long long *out, const unsigned long long *a, const unsigned long long *m) {
    unsigned __int128 square = (unsigned __int128)a[I] * a[I] + m[I];
    out[2 * I] = square >> 64, out[2 * I + 1] = square % m[I];
}

KERNEL byte_tricks(unsigned *out, const unsigned *a, const unsigned *b) {
    unsigned x = a[I], y = b[I];
    unsigned all[] = {__brev(x), __funnelshift_l(x, y, y), __byte_perm(x, y, 0x6134), __dp4a(x, y, 5u), __vaddus4(x, y), __vmaxs2(x, y), __usad(x, y, 1), __umul24(x, y)};
    for (int j = 0; j < 8; j++) out[8 * I + j] = all[j];
}

KERNEL half_axpy(__half2 *out, const __half2 *x, const __nv_bfloat162 *y) {
    float2 v = __bfloat1622float2(__hmul2(y[I], y[I]));
    out[I] = __hmax2(__hfma2(x[I], __lowhigh2highlow(x[I]), __float22half2_rn(v)), __habs2(x[I]));
}

__device__ __noinline__ int paths(int a, int b) { return a && b ? paths(a - 1, b) + paths(a, b - 1) : 1; }
KERNEL recursion(int *out) { out[I] = paths(T % 5, T / 8); }

struct Mixed {
    char tag;
    double weight;
    short steps[5];
};
__device__ __noinline__ Mixed advance(Mixed m, int i) {
    m.steps[i % 5] += m.tag, m.weight *= m.steps[(i + 1) % 5];
    return m;
}
KERNEL structures(double *out, Mixed start) {
    Mixed m = advance(advance(start, T), T + 4);
    out[I] = m.weight + m.steps[T % 5];
}

struct Shape {
    __device__ virtual int area(int size) const = 0;
};
struct Square : Shape {
    __device__ int area(int size) const override { return size * size; }
};
struct Strip : Shape {
    int width = 3;
    __device__ int area(int size) const override { return size * width; }
};
__device__ int negate(int x) { return -x; }
__device__ int twice(int x) { return 2 * x; }
__device__ int (*steps[])(int) = {negate, twice};
__device__ __noinline__ int measure(const Shape &shape, int size) { return shape.area(size); }
KERNEL indirect_calls(int *out) { out[I] = steps[T / 2 % 2](T % 2 ? measure(Square(), T) : measure(Strip(), T)); }

KERNEL interpreter(int *out, const unsigned char *code, int n) {
    int v = T;
    for (int i = 0; i < n; i++) switch (code[I * n + i]) {
        case 0: v += 3; break;
        case 1: v *= 5; break;
        case 2: v ^= v >> 2; break;
        case 3: v = -v; break;
        case 4: v /= 3; break;
        case 5: v %= 11; break;
        case 6: v = abs(v); break;
        case 7: out[I] = v; return;
        case 8: v -= i; break;
        case 9: v |= 8; break;
        }
    out[I] = v;
}

__constant__ float taps[2][3] = {{1, 2, 1}, {-1, 0.5f}};
__device__ int offsets[] = {10, 20, 30};
__device__ int *middle = offsets + 1;
__device__ __noinline__ float read(const float *p) { return *p + 100 * __isShared(p) + 1000 * __isLocal(p); }
KERNEL spaces(float *out, const float *x) {
    __shared__ float tile[64];
    float own[2] = {x[I] + 1, x[I] + 2};
    tile[T] = 2 * x[I];
    __syncthreads();
    const float *choices[] = {x + I, tile + 63 - T, own + T / 4 % 2, &taps[T / 4 % 2][T % 3]};
    out[I] = read(choices[T % 4]) + *middle;
}

KERNEL transpose(float *out, const float *x) {
    __shared__ float tile[2][8][9];
    int column = blockIdx.x * 8 + threadIdx.x, row = blockIdx.y * 8 + threadIdx.y, z = threadIdx.z;
    tile[z][threadIdx.y][threadIdx.x] = x[(z * 16 + row) * 24 + column];
    __syncthreads();
    out[(z * 24 + blockIdx.x * 8 + threadIdx.y) * 16 + blockIdx.y * 8 + threadIdx.x] = tile[1 - z][threadIdx.x][threadIdx.y];
}

KERNEL early_return(int *out, const int *x, int n) {
    __shared__ int v[128];
    if (T >= n) return;
    v[T] = x[T];
    __syncthreads();
    out[T] = v[n - 1 - T];
}

KERNEL named_barriers(int *out, const int *x, int n) {
    __shared__ int slot[32];
    int sum = 0;
    for (int i = 0; i < n; i++) {
        if (T < 32) {
            if (i) asm volatile("bar.sync 2, 64;" ::: "memory");
            slot[T] = x[32 * i + T];
            asm volatile("bar.arrive 1, 64;" ::: "memory");
        } else {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            sum += slot[63 - T];
            if (i + 1 < n) asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
    if (T >= 32) out[T - 32] = sum;
}

KERNEL pipeline(int *out, const int *x, int n) {
    __shared__ int stages[2][64];
    int sum = 0;
    for (int i = 0; i <= n; i++) {
        if (i < n) __pipeline_memcpy_async(&stages[i % 2][T], x + 64 * i + T, 4);
        __pipeline_commit();
        __pipeline_wait_prior(1);
        __syncthreads();
        if (i) sum += stages[1 - i % 2][63 - T];
        __syncthreads();
    }
    out[T] = sum;
}

// cp.async on sm_80, and a bulk copy from sm_90 on.
KERNEL barrier_copy(int *out, const int *x, int n) {
    __shared__ alignas(16) int tile[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (T == 0) init(&barrier, 64);
    __syncthreads();
    int sum = 0;
    for (int i = 0; i < n; i++) {
        cuda::memcpy_async(cg::this_thread_block(), tile, x + 64 * i, cuda::aligned_size_t<16>(256), barrier);
        barrier.arrive_and_wait();
        sum += tile[63 - T];
        barrier.arrive_and_wait();
    }
    out[T] = sum;
}

#if __CUDA_ARCH__ >= 900
KERNEL __cluster_dims__(2, 2, 1) cluster_rotate(int *out, const int *x) {
    __shared__ int v[32], total;
    auto cluster = cg::this_cluster();
    int at = (blockIdx.y * gridDim.x + blockIdx.x) * 32 + T;
    v[T] = x[at], total = 0;
    cluster.sync();
    int value = *cluster.map_shared_rank(v + T, (cluster.block_rank() + 1) % 4);
    atomicAdd(cluster.map_shared_rank(&total, 0), 1);
    cluster.sync();
    out[at] = value + total;
}
#endif

template <class Input, class Sum, int M, int N, int K, class Stored>
__device__ void tile_product(Sum *c, const Stored *a, const Stored *b) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, M, N, K, Input, row_major> x;
    fragment<matrix_b, M, N, K, Input, row_major> y;
    fragment<accumulator, M, N, K, Sum> z;
    load_matrix_sync(z, c, M, mem_col_major);
    for (int k = 0; k < 32; k += K) {
        load_matrix_sync(x, a + k, 32);
        load_matrix_sync(y, b + 32 * k, 32);
        mma_sync(z, x, y, z);
    }
    for (int i = 0; i < z.num_elements; i++) z.x[i] = -z.x[i];
    store_matrix_sync(c, z, M, mem_col_major);
}
KERNEL wmma_f16(__half *c, const __half *a, const __half *b) { tile_product<__half, __half, 32, 8, 16>(c, a, b); }
KERNEL wmma_bf16(float *c, const __nv_bfloat16 *a, const __nv_bfloat16 *b) { tile_product<__nv_bfloat16, float, 16, 16, 16>(c, a, b); }
KERNEL wmma_tf32(float *c, const float *a, const float *b) { tile_product<nvcuda::wmma::precision::tf32, float, 16, 16, 8>(c, a, b); }
KERNEL wmma_s8(int *c, const signed char *a, const signed char *b) { tile_product<signed char, int, 8, 32, 16>(c, a, b); }
KERNEL wmma_f64(double *c, const double *a, const double *b) { tile_product<double, double, 8, 8, 4>(c, a, b); }

KERNEL heap(int *out, int limit) {
    assert(T < limit);
    int *v = (int *)malloc(4 * (T + 1));
    for (int i = 0; i <= T; i++) v[i] = i * i;
    out[T] = v[T / 2];
    free(v);
    if (T < 2) printf("%s %3d|%-6.2f|%llx|%c%%\n", T ? "odd" : "even", -(int)T, T + 0.25f, 1ull << 40, 'a' + T);
}
