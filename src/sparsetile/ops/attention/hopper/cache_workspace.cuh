// The workspace of a call with a KV cache: the plan that cache_plan.cu writes, and the parts that cache_merge.cu adds up.
// docs/design/cache-kernels.md explains the kernels. `_workspace_bytes` in cache_tiles.py follows this layout.
#pragma once
#include "cache_request.cuh"

// An item of work is one piece of one tile. Those of sequences with one tile for one warpgroup are in the SHORT queue.
enum Queue { LONG, SHORT };

struct alignas(16) Overview {
  u32 drawn[2];  // from each queue
  int items[2];
  int short_blocks;  // the thread blocks that start with the SHORT queue
  int merges;
};

// Where one row of the result goes, and what it is made of.
struct alignas(16) Merge {
  i64 result, lse;  // offsets
  int first_part, pieces;
  float sink, v_scale;
};

struct Workspace {
  const Params& p;

  DEV float* parts() const { return (float*)p.workspace; }  // V_DIM sums each, which are not normalised
  DEV Weight* weights() const { return (Weight*)(parts() + (i64)p.spare_rows * V_DIM); }
  DEV Merge* merges() const { return (Merge*)(weights() + p.spare_rows); }
  DEV Overview& overview() const { return *(Overview*)(merges() + p.spare_rows / 2); }
  DEV Request* requests() const { return (Request*)(&overview() + 1); }
  DEV int* first_items(int queue) const { return (int*)(requests() + p.batch + 2) + (i64)queue * (p.batch + 2); }
};
