// CUTLASS's tcgen05 atoms on plain arrays. Every descriptor, and every place in tensor memory, comes from CuTe.
#include <cute/tensor.hpp>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/arch/barrier.h>

using namespace cute;
using Bytes = uint8_t*;
using UMMA::Major;

constexpr int COLUMNS = 64, A_AT = 32, METADATA_AT = 40, SCALE_A_AT = 48, SCALE_B_AT = 56;

// A block's tensor memory, with an image of it in shared memory that a thread can index freely.
template <int Blocks>
struct TensorMemory {
  using Allocator = conditional_t<Blocks == 1, TMEM::Allocator1Sm, TMEM::Allocator2Sm>;
  uint32_t image[128][COLUMNS], base;
  uint64_t done, full;

  // `bit` counts as CuTe does: 2^21 to a lane.
  __device__ uint8_t* at(int column, int bit) { return (uint8_t*)&image[bit >> 21][column] + bit % (1 << 21) / 8; }
  __device__ uint32_t own() { return base + (threadIdx.x / 32 * 32 << 16); }
  __device__ void sync() { Blocks == 1 ? __syncthreads() : cluster_sync(); }

  __device__ void open() {
    if (threadIdx.x < 32) Allocator().allocate(COLUMNS, &base);
    if (threadIdx.x == 0) initialize_barrier(done, 1), initialize_barrier(full, 1);
    for (auto& word : image[threadIdx.x]) word = 0;
    sync();
  }
  __device__ void upload() {
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < COLUMNS; i++) SM100_TMEM_STORE_32dp32b1x::copy(image[threadIdx.x][i], own() + i);
    cutlass::arch::fence_view_async_tmem_store();
    cutlass::arch::fence_view_async_shared();
    sync();
  }
  __device__ void commit() {
    Blocks == 1 ? cutlass::arch::umma_arrive(&done) : cutlass::arch::umma_arrive_multicast_2x1SM(&done, 3 << block_rank_in_cluster());
  }
  __device__ void close() {
    wait_barrier(done, 0);
#pragma unroll 1
    for (int i = 0; i < COLUMNS; i++) SM100_TMEM_LOAD_32dp32b1x::copy(own() + i, image[threadIdx.x][i]);
    cutlass::arch::fence_view_async_tmem_load();
    sync();
    if (threadIdx.x < 32) Allocator().free(base, COLUMNS);
  }
};

// The place of each (row, column) of one instruction's operand.
template <class Fragment, class Shape>
__device__ auto places(Shape shape) {
  return layout<0>(Fragment::make(make_shape(shape, _1{}, _1{})).layout());
}

// Put rows of `Width` bytes in shared memory, and describe them.
template <int Rows, int Width, class T, Major Order>
__device__ uint64_t staged(Bytes room, Bytes rows) {
  using Atom = conditional_t<Order == Major::K, UMMA::Layout_K_SW64_Atom<T>,
                             conditional_t<sizeof(T) == 4, UMMA::Layout_MN_SW128_32B_Atom<T>, UMMA::Layout_MN_INTER_Atom<T>>>;
  constexpr int K = Width / sizeof(T);
  auto tile = make_tensor(make_smem_ptr((T*)room), tile_to_shape(Atom{}, Shape<Int<Rows>, Int<64 / sizeof(T)>>{}));
#pragma unroll 1
  for (int i = threadIdx.x; i < Rows * K; i += 128) tile(i / K, i % K) = ((T*)rows)[i];
  return UMMA::make_umma_desc<Order>(local_tile(tile, Shape<Int<Rows>, Int<32 / sizeof(T) * (Order == Major::K ? 1 : Width / 32)>>{}, make_coord(0, 0)));
}

// D = A B for one atom. `T` is an integer as wide as an element, or a byte. `Scales` is their number in a row.
template <class Op, class Traits, class T, bool Sparse, int Scales, Major Order>
__device__ void multiply(Bytes d, Bytes a, Bytes b, Bytes metadata, Bytes scale_a, Bytes scale_b) {
  constexpr int Blocks = size(typename Traits::ThrID{}), M = size<0>(typename Traits::Shape_MNK{}) / Blocks;
  constexpr int N = size<1>(typename Traits::Shape_MNK{}), K = size<2>(typename Traits::Shape_MNK{});
  constexpr bool FromTensorMemory = is_base_of<UMMA::tmem_frg_base, typename Traits::FrgTypeA>::value;
  extern __shared__ __align__(1024) uint8_t room[];
  auto& memory = *(TensorMemory<Blocks>*)(room + 16384);
  int rank = blockIdx.x, thread = threadIdx.x, row = thread % M;
  memory.open();

  uint64_t of_b = staged<N / Blocks, (32 << Sparse), T, Order>(room, b + rank * N / Blocks * (32 << Sparse));
  conditional_t<FromTensorMemory, uint32_t, uint64_t> of_a;
  if constexpr (FromTensorMemory) {
    auto where = places<typename Traits::FrgTypeA>(Shape<Int<M>, Int<K>>{});
    int copy = Blocks == 2 && M == 64 ? thread / 64 * 64 << 21 : 0;
    for (int k = 0; k < K; k++) *(T*)memory.at(A_AT, where(row, k) * 8 * sizeof(T) + copy) = ((T*)a)[(rank * M + row) * K + k];
    of_a = memory.base + A_AT;
  } else {
    of_a = staged<M, 32, T, Order>(room + 8192, a + rank * M * 32);
  }
  if constexpr (Sparse) {
    constexpr int Size = sizeof(T) == 1 ? 8 : 4;
    auto where = places<typename Traits::FrgTypeE>(Shape<Int<M>, Int<K>>{});
    for (int i = 0; i < Size; i++)
      *memory.at(METADATA_AT + (Size == 4), int64_t(where(row, i * K / Size)) * 8 * Size / K) = metadata[(rank * M + row) * Size + i];
  }
  if constexpr (Scales) {
    using Along = Shape<Int<K / Scales>, Int<Scales>>;
    auto in_a = places<typename Traits::FrgTypeSFA>(Shape<Int<M>, Along>{});
    auto in_b = places<typename Traits::FrgTypeSFB>(Shape<Int<N>, Along>{});
    for (int i = 0; i < Scales; i++) {
      for (int j = thread; j < size<0>(in_a); j += 128) *memory.at(SCALE_A_AT, 8 * in_a(j, i * K / Scales)) = scale_a[(rank * M + j % M) * Scales + i];
      for (int j = thread; j < size<0>(in_b); j += 128) *memory.at(SCALE_B_AT, 8 * in_b(j, i * K / Scales)) = scale_b[j % N * Scales + i];
    }
  }
  memory.upload();

  if (thread < 32 && rank == 0) {
    uint32_t base = memory.base, sparsity = base + METADATA_AT;
    auto fields = Traits().idesc_;
    fields.sparse_id2_ = Sparse && sizeof(T) > 1;
    uint64_t instruction = uint64_t(uint32_t(fields)) << 32 | Sparse * sparsity;
    if constexpr (Scales && Sparse) Op::fma(of_a, of_b, base, 0, instruction, base + SCALE_A_AT, base + SCALE_B_AT, sparsity);
    else if constexpr (Scales) Op::fma(of_a, of_b, base, 0, instruction, base + SCALE_A_AT, base + SCALE_B_AT);
    else if constexpr (Sparse) Op::fma(of_a, of_b, base, 0, instruction, sparsity);
    else Op::fma(of_a, of_b, base, 0, instruction);
    memory.commit();
  }
  memory.close();
  auto where = places<typename Traits::FrgTypeC>(Shape<Int<M>, Int<N>>{});
#pragma unroll 1
  for (int n = 0; n < N; n++) ((uint32_t*)d)[(rank * M + row) * N + n] = *(uint32_t*)memory.at(0, 32 * where(row, n));
}

// Copy rows to tensor memory. `out` gets each copy of each row, in CuTe's order of the atom's values.
template <class Op, int Rows, int Width>
__device__ void copy_rows(Bytes out, Bytes rows) {
  extern __shared__ __align__(1024) uint8_t room[];
  auto& memory = *(TensorMemory<1>*)(room + 16384);
  memory.open();
  uint64_t source = staged<Rows, Width, uint8_t, Major::K>(room, rows);
  memory.upload();
  if (threadIdx.x < 32) {
    if (elect_one_sync()) Op::copy(source, memory.base);
    memory.commit();
  }
  memory.close();
  typename Copy_Traits<Op>::ValID where;
  constexpr int Lanes = size<0>(where);
  for (int i = 0; i < Width; i++)
    out[threadIdx.x * Width + i] = *memory.at(0, where(threadIdx.x % Lanes + Lanes * 8 * (i + threadIdx.x / Lanes * Width)));
}

// Two pairs of blocks, which load by TMA and share B: CUTLASS finds a pair's leader by masking a shared address.
extern "C" __global__ __cluster_dims__(4) void pairs_by_tma(
    Bytes d, const __grid_constant__ TmaDescriptor a, const __grid_constant__ TmaDescriptor b) {
  using Op = SM100_MMA_F16BF16_2x1SM_SS<half_t, half_t, float, 256, 32, Major::K, Major::K>;
  extern __shared__ __align__(1024) uint8_t room[];
  auto& memory = *(TensorMemory<2>*)(room + 16384);
  int rank = block_rank_in_cluster();
  memory.open();
  if (threadIdx.x == 0) {
    if (rank % 2 == 0) set_barrier_transaction_bytes(memory.full, (256 + 32) * 64);
    SM100_TMA_2SM_LOAD_2D::copy(&a, &memory.full, 0, room + 8192, 0, 128 * rank);
    SM100_TMA_2SM_LOAD_MULTICAST_2D::copy(&b, &memory.full, 5 << rank % 2, 0, room + rank / 2 * 512, 0, rank % 2 * 16 + rank / 2 * 8);
  }
  if (threadIdx.x < 32 && rank % 2 == 0) {
    auto describe = [](Bytes at) {
      auto shape = tile_to_shape(UMMA::Layout_K_SW64_Atom<half_t>{}, Shape<_128, _32>{});
      return UMMA::make_umma_desc<Major::K>(local_tile(make_tensor(make_smem_ptr((half_t*)at), shape), Shape<_128, _16>{}, make_coord(0, 0)));
    };
    wait_barrier(memory.full, 0);
    uint64_t instruction = UMMA::make_runtime_instr_desc(MMA_Traits<Op>().idesc_);
    for (int k = 0; k < 2; k++) Op::fma(describe(room + 8192 + 32 * k), describe(room + 32 * k), memory.base, k, instruction);
    memory.commit();
  }
  wait_barrier(memory.done, 0);
  for (int i = 0; i < 32; i++) SM100_TMEM_LOAD_32dp32b1x::copy(memory.own() + i, ((uint32_t*)d)[(128 * rank + threadIdx.x) * 32 + i]);
  cutlass::arch::fence_view_async_tmem_load();
  memory.sync();
  if (threadIdx.x < 32) TMEM::Allocator2Sm().free(memory.base, COLUMNS);
}
