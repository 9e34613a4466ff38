// Softmax of scale * x + mask. Each element is read once, exponentiated once and written once.
//
// A warp weighs its scores against its own maximum. So the team needs one exchange, of each warp's maximum and sum,
// and the correction to the row's maximum folds into the factor that normalises.
#include "row.cuh"
#include "tma.cuh"

// Subtracts before it scales by log2(e), which would overflow a mask's most negative float.
DEV float weight(float score, float top) { return exp2f((score - (top == -INF ? 0.f : top)) * LOG2_E); }

DEV const char* mask_row(const Params& p, u32 index) {
  const u32 plane = divide(index, p.per_inner), outer = divide(plane, p.per_middle);
  const u32 inner = index - plane * p.inner, middle = plane - outer * p.middle;
  return p.mask + (inner * p.inner_stride + middle * p.middle_stride + outer * p.outer_stride) * MASK_BYTES;
}

// The first column that causality hides; it may lie outside the row. Without causality the offset is the width.
DEV int causal_end(const Params& p, u32 index) {
  const int query = index - divide(index, p.per_query) * p.queries;
  return query + min(p.causal_offset, p.width - 1) + 1;
}

// The mask's entries for one piece. Unless all is aligned, they may start anywhere, and are read one by one.
template <int COUNT> struct MaskEntries {
  static constexpr int RUN = ALIGNED ? COUNT : 1;
  Piece<MASK_BYTES ? MASK_BYTES : 1, RUN> runs[COUNT / RUN];

  DEV void load(const char* row, int column) {
    if (MASK_BYTES) UNROLL for (int i = 0; i < COUNT; i += RUN) runs[i / RUN].load(row + column * MASK_BYTES, i);
  }
  DEV bool keeps(int i) const { return MASK_BYTES != 1 || runs[i / RUN].is_set(i % RUN); }
  DEV float score(int i, float x, float scale) const {
    if constexpr (MASK_BYTES > 1) return fmaf(x, scale, runs[i / RUN][i % RUN]);
    else return x * scale;
  }
};

template <class Part> struct Scores {
  static constexpr int PIECES = Part::PIECES, COUNT = Part::COUNT;
  Piece<BYTES, COUNT> x[PIECES];
  MaskEntries<COUNT> mask[PIECES];
  float values[PIECES][COUNT];  // scores, and then weights
  int end;                      // of the columns that are visible

  // Starts all loads before anything waits for one. Pieces that causality hides entirely are not read.
  DEV void load(const Params& p, const Row& row) {
    end = min(Part::limit(row), causal_end(p, row.index));
    UNROLL for (int i = 0; i < PIECES; i++)
      if (Part::column(row, i) < end) x[i].load(p.x + row.offset, Part::column(row, i));
    const char* entries = mask_row(p, row.index);
    UNROLL for (int i = 0; i < PIECES; i++)
      if (Part::column(row, i) < end) mask[i].load(entries, Part::column(row, i));
  }
  // Returns the largest score.
  DEV float score(const Params& p, const Row& row) {
    float top = -INF;
    UNROLL for (int i = 0; i < PIECES; i++) {
      const int visible = max(end, 0) - Part::column(row, i);
      UNROLL for (int j = 0; j < COUNT; j++) {
        const float score = mask[i].score(j, x[i][j], p.scale);
        values[i][j] = (j < visible) & mask[i].keeps(j) ? score : -INF;  // `&&` would compile to branches.
        top = fmaxf(top, values[i][j]);
      }
    }
    return top;
  }
  // Returns the sum of the weights.
  DEV float weigh(float top) {
    float sums[COUNT] = {}, total = 0.f;
    UNROLL for (int i = 0; i < PIECES; i++)
      UNROLL for (int j = 0; j < COUNT; j++) sums[j] += values[i][j] = weight(values[i][j], top);
    UNROLL for (int j = 0; j < COUNT; j++) total += sums[j];
    return total;
  }
  DEV void write(const Params& p, const Row& row, float factor) {
    UNROLL for (int i = 0; i < PIECES; i++) {
      UNROLL for (int j = 0; j < COUNT; j++) values[i][j] *= factor;
      if (Part::column(row, i) < Part::limit(row)) store(p.out + row.offset, Part::column(row, i), values[i]);
    }
  }
};

// What turns a warp's weights into probabilities, given their maximum and sum. Zero for a row with nothing visible.
DEV float normaliser(const Row& row, float top, float total) {
  float share = 1.f;
  if constexpr (WARPS > 1) {
    const float2* warps = exchange({top, total}, row.member / 32);
    float row_top = -INF;
    UNROLL for (int i = 0; i < READS; i++) row_top = fmaxf(row_top, warps[entry_read(i)].x);
    row_top = lanes_max<READERS>(row_top);
    total = 0.f;
    UNROLL for (int i = 0; i < READS; i++) total += warps[entry_read(i)].y * weight(warps[entry_read(i)].x, row_top);
    total = lanes_sum<READERS>(total);
    share = weight(top, row_top);
  }
  return total == 0.f ? 0.f : share / total;
}

// A team loads nothing while it computes and exchanges, so it asks L2 for a row that a later team will need. On an H100
// a lead of 2 to 4 MB is best, and 8 MB is worse than none.
DEV void prefetch_later_row(const Params& p, const Row& row) {
  constexpr u32 LEAD_ROWS = (3 << 20) / (16 * MEMBERS * VECTORS);
  const u32 index = row.index + LEAD_ROWS;
  if (LANES < 32 || threadIdx.x % LANES || index >= p.rows) return;
  const i64 first = (i64)index * p.width;
  const int head = to_alignment(first);
  const int vectors = (max(min(causal_end(p, index), p.width), head) - head) / VECTOR, share = (vectors + CLUSTER - 1) / CLUSTER;
  const int before = blockIdx.x % CLUSTER * share, count = min(share, vectors - before);
  if (count > 0) tma_prefetch(p.x + (first + head) * BYTES + 16 * before, 16 * count);
}

TEAM_KERNEL void sparsetile_softmax_forward(const __grid_constant__ Params p) {
  join_team();
  const Row row(p);
  Scores<Body> body;
  Scores<Edges> edges;
  body.load(p, row);
  if (!ALIGNED) edges.load(p, row);
  prefetch_later_row(p, row);
  finish_starting_loads(p);
  const float top = lanes_max<WARP_LANES>(fmaxf(body.score(p, row), ALIGNED ? -INF : edges.score(p, row)));
  const float total = lanes_sum<WARP_LANES>(body.weigh(top) + (ALIGNED ? 0.f : edges.weigh(top)));
  const float factor = normaliser(row, top, total);
  body.write(p, row, factor);
  if (!ALIGNED) edges.write(p, row, factor);
}
