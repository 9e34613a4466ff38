// TMA copies. One thread issues each of them for a whole box. A load counts its bytes at an mbarrier.
#pragma once
#include "base.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// A box's first element in a tensor map of five dimensions.
struct Box { int column, row, z, w, v; };
#define BOX(at) "r"(at.column), "r"(at.row), "r"(at.z), "r"(at.w), "r"(at.v)

DEV void tma_load(u32 to, const TensorMap& map, Box at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to), "l"(&map), BOX(at), "r"(barrier) : "memory");
}
DEV void tma_load(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// Loads a box to the same place in each block of the cluster that has a bit in `blocks`, and counts it at that block's barrier.
DEV void tma_multicast(u32 to, const TensorMap& map, Box at, u32 barrier, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to), "l"(&map), BOX(at), "r"(barrier), "h"(blocks) : "memory");
}

// How long L2 should keep what a copy touches. EVICT_LAST outlasts the kernel, unless a read with DEMOTE undoes it.
enum class CacheHint : u64 {
  EVICT_NORMAL = 0x1000000000000000,
  EVICT_FIRST = 0x12F0000000000000,
  EVICT_LAST = 0x14F0000000000000,
  DEMOTE = 0x16F0000000000000,
};

DEV void tma_load(u32 to, const TensorMap& map, Box at, u32 barrier, CacheHint hint) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to), "l"(&map), BOX(at), "r"(barrier), "l"((u64)hint) : "memory");
}
DEV void tma_load(u32 to, const TensorMap& map, int column, int row, u32 barrier, CacheHint hint) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"((u64)hint) : "memory");
}

// Loads contiguous bytes. `bytes` and both addresses are multiples of 16.
DEV void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEV void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier, CacheHint hint) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"((u64)hint) : "memory");
}

DEV void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEV void tma_prefetch(const TensorMap& map, Box at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), BOX(at) : "memory");
}
DEV void tma_prefetch(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row) : "memory");
}
// `bytes` and the address are multiples of 16.
DEV void tma_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

DEV void tma_store(const TensorMap& map, Box at, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               ::"l"(&map), BOX(at), "r"(from) : "memory");
}
DEV void tma_store(const TensorMap& map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}
// Stores contiguous bytes. `bytes` and both addresses are multiples of 16.
DEV void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
// Adds floats in shared memory to those at `to`, atomically.
DEV void tma_reduce_add(float* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
DEV void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until this thread's committed stores have read their shared memory.
DEV void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
