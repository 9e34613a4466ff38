// The copy engine. One thread issues each of these for a whole tile.
#pragma once
#include "base.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// A tile's first element in a tensor map of five dimensions.
struct Box { int column, row, z, w, v; };
#define BOX(at) "r"(at.column), "r"(at.row), "r"(at.z), "r"(at.w), "r"(at.v)

DEV void tma_load(u32 to, const TensorMap& map, Box at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to), "l"(&map), BOX(at), "r"(barrier) : "memory");
}
DEV void tma_prefetch(const TensorMap& map, Box at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), BOX(at) : "memory");
}
// `bytes` and the address are multiples of 16.
DEV void tma_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
DEV void tma_store(const TensorMap& map, Box at, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               ::"l"(&map), BOX(at), "r"(from) : "memory");
}
// Adds floats in shared memory to those at `to`, atomically.
DEV void tma_add(float* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
DEV void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until this thread's committed stores have read their shared memory.
DEV void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
