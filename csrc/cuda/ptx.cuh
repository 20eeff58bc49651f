// Every PTX instruction that the kernels use, each behind one function, so that the emulator in
// tests/emulator can replace this file. Addresses of type uint32_t are in shared memory.
//
// Instructions that the target architecture lacks compile to a trap; the host never selects them.
#pragma once

#include "common.cuh"

#if __CUDA_ARCH__ >= 800
#define KANEXT_AMPERE_PTX(...) asm volatile(__VA_ARGS__)
#else
#define KANEXT_AMPERE_PTX(...) __trap()
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define KANEXT_HOPPER_PTX(...) asm volatile(__VA_ARGS__)
#else
#define KANEXT_HOPPER_PTX(...) __trap()
#endif

namespace kanext::cuda::ptx {

// The architecture of this compilation pass, as far as these instructions go: 0, 80 or 90 (sm_90a).
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr int kFeatureLevel = 90;
#elif __CUDA_ARCH__ >= 800
constexpr int kFeatureLevel = 80;
#else
constexpr int kFeatureLevel = 0;
#endif

// Arithmetic

// Both are within two units in the last place, and flush subnormal numbers to zero.
KANEXT_INLINE float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

KANEXT_INLINE float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Counts of 64 and more give 0.
KANEXT_INLINE uint64_t shift_left(uint64_t bits, uint32_t count) {
  asm("shl.b64 %0, %0, %1;" : "+l"(bits) : "r"(count));
  return bits;
}

KANEXT_INLINE uint64_t shift_right(uint64_t bits, uint32_t count) {
  asm("shr.b64 %0, %0, %1;" : "+l"(bits) : "r"(count));
  return bits;
}

// __byte_perm, but a selector nibble with bit 3 set fills its byte with the selected byte's sign.
KANEXT_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// To the nearest, with ties away from zero.
KANEXT_INLINE uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

template <class Half>
KANEXT_INLINE uint32_t pack_halves(float low, float high) {
  uint32_t word = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Half, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
#endif
  return word;
}

// Stops the compiler from moving accesses to this register across the surrounding instructions.
KANEXT_INLINE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
KANEXT_INLINE void pin_register(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

KANEXT_INLINE uint32_t get_shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Warp-level products, from sm_80. S is __half, __nv_bfloat16, or float for TF32.

// Four 8 × 16-byte matrices. Lane n gives the address of row n % 8 of matrix n / 8, and receives
// word n % 4 of row n / 4 of each matrix.
KANEXT_INLINE void load_matrices(uint32_t (&words)[4], uint32_t address) {
  KANEXT_AMPERE_PTX(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
      "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// clang-format off
#define KANEXT_FOR_TYPE(S, instruction, half_depth, tf32_depth)                             \
  if constexpr (std::is_same_v<S, float>) { instruction(tf32_depth, "tf32", ""); }          \
  else if constexpr (std::is_same_v<S, __half>) { instruction(half_depth, "f16", ", 0"); }  \
  else { instruction(half_depth, "bf16", ", 0"); }

#define KANEXT_SUMS_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define KANEXT_WORDS(words) "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])

// sums[0..4) (16 × 8) += a (16 × k) b (k × 8), where k values are 32 bytes.
template <class S>
KANEXT_INLINE void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define KANEXT_MMA(depth, type, transpose)                                                  \
  KANEXT_AMPERE_PTX("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type ".f32 "   \
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                    : KANEXT_SUMS_4(0) : KANEXT_WORDS(a), "r"(b0), "r"(b1))
  KANEXT_FOR_TYPE(S, KANEXT_MMA, "16", "8")
}

// The same for twice the k, with a 2:4 sparse a (1:2 in TF32).
template <class S, int kSelector>
KANEXT_INLINE void mma_sparse(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4],
                              uint32_t metadata) {
#define KANEXT_MMA_SPARSE(depth, type, transpose)                                           \
  KANEXT_AMPERE_PTX("mma.sp::ordered_metadata.sync.aligned.m16n8k" depth ".row.col.f32."    \
                    type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "               \
                    "{%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                       \
                    : KANEXT_SUMS_4(0)                                                      \
                    : KANEXT_WORDS(a), KANEXT_WORDS(b), "r"(metadata), "n"(kSelector))
  KANEXT_FOR_TYPE(S, KANEXT_MMA_SPARSE, "32", "16")
}

// Warpgroup-level products, on sm_90a. They complete at wait_wgmma().
//
// sums (64 × n) = a (64 × k) b (k × n) + (accumulate ? sums : 0), with b given by a shared-memory
// descriptor. Inline PTX lists every register, so there is an overload for each n.

#define KANEXT_SUMS_8(n) KANEXT_SUMS_4(n), KANEXT_SUMS_4(n + 4)
#define KANEXT_SUMS_32(n) \
  KANEXT_SUMS_8(n), KANEXT_SUMS_8(n + 8), KANEXT_SUMS_8(n + 16), KANEXT_SUMS_8(n + 24)
#define KANEXT_SUMS_64(n) KANEXT_SUMS_32(n), KANEXT_SUMS_32(n + 32)
#define KANEXT_SUMS_72(n) KANEXT_SUMS_64(n), KANEXT_SUMS_8(n + 64)
#define KANEXT_SUMS_96(n) KANEXT_SUMS_64(n), KANEXT_SUMS_32(n + 64)
#define KANEXT_SUMS_128(n) KANEXT_SUMS_64(n), KANEXT_SUMS_64(n + 64)
#define KANEXT_DECADE(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define KANEXT_FIRST_30 KANEXT_DECADE() KANEXT_DECADE(1) KANEXT_DECADE(2)
#define KANEXT_FIRST_60 KANEXT_FIRST_30 KANEXT_DECADE(3) KANEXT_DECADE(4) KANEXT_DECADE(5)
#define KANEXT_REGISTERS_32 KANEXT_FIRST_30 "%30, %31"
#define KANEXT_REGISTERS_64 KANEXT_FIRST_60 "%60, %61, %62, %63"
#define KANEXT_REGISTERS_72 KANEXT_FIRST_60 KANEXT_DECADE(6) "%70, %71"
#define KANEXT_FIRST_90 KANEXT_FIRST_60 KANEXT_DECADE(6) KANEXT_DECADE(7) KANEXT_DECADE(8)
#define KANEXT_REGISTERS_96 KANEXT_FIRST_90 "%90, %91, %92, %93, %94, %95"
#define KANEXT_REGISTERS_128 KANEXT_FIRST_90 KANEXT_DECADE(9) \
  KANEXT_DECADE(10) KANEXT_DECADE(11) "%120, %121, %122, %123, %124, %125, %126, %127"

#define KANEXT_WGMMA(count, opcode, type, operands, flag, transpose)                        \
  KANEXT_HOPPER_PTX("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async" opcode    \
                    ".f32." type "." type " {" KANEXT_REGISTERS_##count "}, " operands      \
                    ", p, 1, 1" transpose "; }"                                             \
                    : KANEXT_SUMS_##count(0)                                                \
                    : KANEXT_WORDS(a), "l"(descriptor), "r"(metadata), "n"(kSelector),      \
                      "r"(accumulate))

// kSelector is 0 or 1 for a sparse a, and -1 for a dense one.
#define KANEXT_DEFINE_WGMMA(count, columns, dense, sparse, flag)                            \
  template <class S, int kSelector>                                                         \
  KANEXT_INLINE void wgmma(float (&sums)[count], const uint32_t (&a)[4],                    \
                           uint64_t descriptor, int accumulate, uint32_t metadata) {        \
    constexpr bool kIsTf32 = std::is_same_v<S, float>, kIsF16 = std::is_same_v<S, __half>;  \
    if constexpr (kSelector < 0 && kIsTf32) {                                               \
      KANEXT_WGMMA(count, ".sync.aligned.m64n" columns "k8", "tf32", dense, flag, "");      \
    } else if constexpr (kSelector < 0 && kIsF16) {                                         \
      KANEXT_WGMMA(count, ".sync.aligned.m64n" columns "k16", "f16", dense, flag, ", 0");   \
    } else if constexpr (kSelector < 0) {                                                   \
      KANEXT_WGMMA(count, ".sync.aligned.m64n" columns "k16", "bf16", dense, flag, ", 0");  \
    } else if constexpr (kIsTf32) {                                                         \
      KANEXT_WGMMA(count, ".sp.sync.aligned.m64n" columns "k16", "tf32", dense sparse, flag, "");     \
    } else if constexpr (kIsF16) {                                                          \
      KANEXT_WGMMA(count, ".sp.sync.aligned.m64n" columns "k32", "f16", dense sparse, flag, ", 0");   \
    } else {                                                                                \
      KANEXT_WGMMA(count, ".sp.sync.aligned.m64n" columns "k32", "bf16", dense sparse, flag, ", 0");  \
    }                                                                                       \
  }

KANEXT_DEFINE_WGMMA(32, "64", "{%32, %33, %34, %35}, %36", ", %37, %38", "%39")
KANEXT_DEFINE_WGMMA(64, "128", "{%64, %65, %66, %67}, %68", ", %69, %70", "%71")
KANEXT_DEFINE_WGMMA(72, "144", "{%72, %73, %74, %75}, %76", ", %77, %78", "%79")
KANEXT_DEFINE_WGMMA(96, "192", "{%96, %97, %98, %99}, %100", ", %101, %102", "%103")
KANEXT_DEFINE_WGMMA(128, "256", "{%128, %129, %130, %131}, %132", ", %133, %134", "%135")
    // clang-format on

    KANEXT_INLINE void fence_wgmma() {
  KANEXT_HOPPER_PTX("wgmma.fence.sync.aligned;" :: : "memory");
}

KANEXT_INLINE void commit_wgmma() {
  KANEXT_HOPPER_PTX("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Until at most kPending committed groups are incomplete.
template <int kPending>
KANEXT_INLINE void wait_wgmma() {
  KANEXT_HOPPER_PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's earlier shared-memory writes visible to wgmma and to bulk copies.
KANEXT_INLINE void fence_async_proxy() {
  KANEXT_HOPPER_PTX("fence.proxy.async.shared::cta;" :: : "memory");
}

// Asynchronous 16-byte copies, from sm_80

KANEXT_INLINE void copy_async(uint32_t target, const void* source) {
  KANEXT_AMPERE_PTX("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target),
                    "l"(source) : "memory");
}

KANEXT_INLINE void commit_copies() { KANEXT_AMPERE_PTX("cp.async.commit_group;" :: : "memory"); }

// Until at most kPending of this thread's committed groups are incomplete.
template <int kPending>
KANEXT_INLINE void wait_copies() {
  KANEXT_AMPERE_PTX("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Named barriers, which complete when `thread_count` threads have arrived or are waiting

KANEXT_INLINE void sync_named_barrier(int index, int thread_count) {
  asm volatile("bar.sync %0, %1;" ::"r"(index), "r"(thread_count) : "memory");
}

KANEXT_INLINE void arrive_named_barrier(int index, int thread_count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(index), "r"(thread_count) : "memory");
}

// Memory barriers, bulk copies and clusters, on sm_90a

KANEXT_INLINE void init_mbarrier(uint32_t barrier, int arrival_count) {
  KANEXT_HOPPER_PTX("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier),
                    "r"(arrival_count) : "memory");
}

KANEXT_INLINE void fence_mbarrier_init() {
  KANEXT_HOPPER_PTX("fence.mbarrier_init.release.cluster;" :: : "memory");
}

// Arrives at the barrier with this address in the cluster's block `rank`.
KANEXT_INLINE void arrive_mbarrier(uint32_t barrier, uint32_t rank) {
  KANEXT_HOPPER_PTX(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank) : "memory");
}

// Arrives, and makes the current phase wait for `byte_count` bytes of bulk copies too.
KANEXT_INLINE void arrive_and_expect(uint32_t barrier, uint32_t byte_count) {
  KANEXT_HOPPER_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                    "r"(byte_count) : "memory");
}

// Until the phase with this parity is complete.
KANEXT_INLINE void wait_mbarrier(uint32_t barrier, uint32_t parity) {
  KANEXT_HOPPER_PTX(
      "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra RETRY; }" ::"r"(barrier),
      "r"(parity) : "memory");
}

KANEXT_INLINE void copy_bulk(uint32_t target, const void* source, uint32_t byte_count,
                             uint32_t barrier) {
  KANEXT_HOPPER_PTX(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(byte_count), "r"(barrier) : "memory");
}

// The same into each block of the cluster whose bit is set in `block_mask`.
KANEXT_INLINE void multicast_bulk(uint32_t target, const void* source, uint32_t byte_count,
                                  uint32_t barrier, uint16_t block_mask) {
  KANEXT_HOPPER_PTX(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(byte_count), "r"(barrier), "h"(block_mask) : "memory");
}

// All threads of the cluster. A launch without clusters has clusters of one block.
KANEXT_INLINE void sync_cluster() {
  KANEXT_HOPPER_PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" :: : "memory");
}

}  // namespace kanext::cuda::ptx
