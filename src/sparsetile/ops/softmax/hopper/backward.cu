// scale * probs * (grad - sum(grad * probs)). Both rows wait in registers, still packed, for the sum.
#include "row.cuh"

template <class Part> struct Gradients {
  static constexpr int PIECES = Part::PIECES, COUNT = Part::COUNT;
  Piece<BYTES, COUNT> grad[PIECES], probs[PIECES];

  DEV void load(const Params& p, const Row& row) {
    UNROLL for (int i = 0; i < PIECES; i++) {
      const int column = Part::column(row, i);
      if (column < Part::limit(row)) {
        grad[i].load(p.x + row.offset, column);
        probs[i].load(p.probs + row.offset, column);
      }
    }
  }
  DEV float dot() {
    float sums[COUNT] = {}, total = 0.f;
    UNROLL for (int i = 0; i < PIECES; i++) {
      grad[i].clear_like(probs[i]);  // The gradient of a hidden entry may be NaN.
      UNROLL for (int j = 0; j < COUNT; j++) sums[j] = fmaf(grad[i][j], probs[i][j], sums[j]);
    }
    UNROLL for (int j = 0; j < COUNT; j++) total += sums[j];
    return total;
  }
  DEV void write(const Params& p, const Row& row, float dot) {
    // Zero, which the compiler cannot know. It would otherwise keep what `dot` unpacked, in twice the registers.
    const u32 zero = BYTES == 2 ? p.width >> 31 : 0;
    UNROLL for (int i = 0; i < PIECES; i++) {
      UNROLL for (int j = 0; j < grad[i].WORDS; j++) grad[i].words[j] ^= zero, probs[i].words[j] ^= zero;
      float values[COUNT];
      UNROLL for (int j = 0; j < COUNT; j++) values[j] = (grad[i][j] - dot) * probs[i][j] * p.scale;
      if (Part::column(row, i) < Part::limit(row)) store(p.out + row.offset, Part::column(row, i), values);
    }
  }
};

DEV float team_sum(const Row& row, float value) {
  value = lanes_sum<WARP_LANES>(value);
  if constexpr (WARPS > 1) {
    const float2* warps = exchange({value, 0.f}, row.member / 32);
    value = 0.f;
    UNROLL for (int i = 0; i < READS; i++) value += warps[entry_read(i)].x;
    value = lanes_sum<READERS>(value);
  }
  return value;
}

TEAM_KERNEL void sparsetile_softmax_backward(const __grid_constant__ Params p) {
  join_team();
  const Row row(p);
  Gradients<Body> body;
  Gradients<Edges> edges;
  body.load(p, row);
  if (!ALIGNED) edges.load(p, row);
  finish_starting_loads(p);
  const float dot = team_sum(row, body.dot() + (ALIGNED ? 0.f : edges.dot()));
  body.write(p, row, dot);
  if (!ALIGNED) edges.write(p, row, dot);
}
