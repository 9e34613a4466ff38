// The copy engine. One thread issues each of these for a whole tile.
#pragma once
#include "base.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// How long L2 should keep what a copy touches.
enum class Reuse : u64 { NORMAL = 0x1000000000000000, NONE = 0x12F0000000000000 };

DEV void tma_load(u32 to, const TensorMap& map, int4 at, u32 barrier, Reuse reuse) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"((u64)reuse)
               : "memory");
}
DEV void tma_prefetch(const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w) : "memory");
}
DEV void tma_store(const TensorMap& map, int4 at, u32 from, Reuse reuse) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], %6;"
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from), "l"((u64)reuse) : "memory");
}
// Adds floats in shared memory to those at `to`, atomically.
DEV void tma_add(float* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
DEV void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until this thread's committed stores have read their shared memory.
DEV void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
