// The copy engine's loads of the weight and of x.
#pragma once
#include "tma.cuh"

// How long L2 should keep what a copy touches.
enum class Reuse : u64 { NORMAL = 0x1000000000000000, NONE = 0x12F0000000000000 };

DEV void bulk_load(u32 to, const char* from, u32 bytes, u32 barrier, Reuse reuse) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"((u64)reuse) : "memory");
}

DEV void box_load(u32 to, const TensorMap& map, int column, int line, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(line), "r"(barrier) : "memory");
}
