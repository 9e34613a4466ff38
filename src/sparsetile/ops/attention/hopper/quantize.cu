// Quantises K and V for forward_int8.cu, in one pass over memory. A thread block makes one Group, and a warp 16 keys of it.
#include "int8.cuh"

constexpr int WARPS = KEY_STEP / 16;

struct Shared {
  Buffer<Element, KEY_STEP, QK_DIM> keys;
  Buffer<Element, KEY_STEP, V_DIM> values;
  Stage result;
  float4 sums[WARPS][32];
  float2 peaks[WARPS];  // of the keys less their mean, and of the values
  u32 counts[WARPS], flags[WARPS];
  u64 arrived[2];
  Suspects suspects;
};
static_assert(sizeof(Shared) <= QUANTIZE_BYTES, "kernels.py sizes shared memory");

// Finds this block's group. Returns false if no tile will ask for it.
DEV bool find_group(const Params& p, const Suspects& suspects, Step& step) {
  const Sequences side = key_sequences(p, suspects);
  const int slot = blockIdx.x / p.kv_heads, groups = ceil_div(p.tokens_k, KEY_STEP);
  step.kv_head = blockIdx.x % p.kv_heads;
  step.sequence = side.offsets ? side.find_segment<KEY_STEP>(slot) - 1 : slot / groups;
  step.position = (slot - (side.offsets ? side.first_slot<KEY_STEP>(step.sequence + 1) : step.sequence * groups)) * KEY_STEP;
  step.queries = 0;
  side.measure(step.sequence, step.keys, step.outer_k);
  return step.position < step.keys && step.in_sequence(p) && !step.too_long(p);
}

// Returns a bit for each of the warp's keys that is inside the sequence and no padding.
DEV u32 find_valid_keys(const Params& p, const Step& step, Shared& shared, int warp) {
  const int key = 16 * warp + lane_index() % 16;
  const i64 at = step.sequence * p.bias_strides.x + (i64)(step.position + key) * p.bias_key_stride;
  const bool inside = step.position + key < step.keys;
  const float bias = inside && p.key_bias ? __ldg(p.key_bias + at) : 0.f;
  const bool visible = inside && bias != -INF && (!p.key_mask || __ldg(p.key_mask + at));
#if KEY_BIAS
  constexpr float BOUND = 3e38f;  // fp32's lowest number would overflow in powers of two
  shared.result.group.bias[key] = bias < INF ? fminf(fmaxf(bias * LOG2_E, -BOUND), BOUND) : NOT_A_NUMBER;
#endif
  const u32 valid = __ballot_sync(ALL_LANES, visible) & 0xffff, biased = __any_sync(ALL_LANES, visible && bias != 0.f);
  ((u16*)shared.result.group.hidden)[warp] = ~valid;
  shared.counts[warp] = __popc(valid);
  shared.flags[warp] = (valid != 0xffff) * Header::PADDED | (valid != 0) * Header::VISIBLE | biased * Header::FLOATS;
  return valid;
}

// Each lane keeps one half of `v`, and adds its partner's.
template <int N> DEV void add_halves(float* v, int partner) {
  const bool upper = lane_index() & partner;
  UNROLL for (int i = 0; i < N / 2; i++) {
    const float kept = upper ? v[i + N / 2] : v[i], sent = upper ? v[i] : v[i + N / 2];
    v[i] = kept + __shfl_xor_sync(ALL_LANES, sent, partner);
  }
}

// Sums the warp's 16 rows. Lane l gets the four channels of a row's l-th word.
DEV float4 sum_rows(const Accumulator<QK_DIM>& x) {
  float v[QK_DIM / 4];
  UNROLL for (int i = 0; i < QK_DIM / 4; i++) v[i] = x[element_of(i / 4 * 2, i % 4)] + x[element_of(i / 4 * 2 + 1, i % 4)];
  if constexpr (QK_DIM == 128) {
    add_halves<32>(v, 16);
  } else {
    UNROLL for (int i = 0; i < 16; i++) v[i] += __shfl_xor_sync(ALL_LANES, v[i], 16);
  }
  add_halves<16>(v, 8), add_halves<8>(v, 4);
  return {v[0], v[1], v[2], v[3]};
}

// The argument is not negative, so its bits order as it does, with NaN above all.
DEV float warp_peak(float x) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x))); }

// Quantises the group's mean, and takes it off the valid rows.
DEV void subtract_mean(Accumulator<QK_DIM>& x, const bool (&valid)[2], Shared& shared, int warp) {
  const int lane = lane_index();
  float mean[4] = {}, peak = SMALLEST_PEAK;
  u32 count = 0;
  UNROLL for (int w = 0; w < WARPS; w++) {
    const float4 part = shared.sums[w][lane];
    mean[0] += part.x, mean[1] += part.y, mean[2] += part.z, mean[3] += part.w, count += shared.counts[w];
  }
  UNROLL for (int j = 0; j < 4; j++) mean[j] /= max(count, 1u), peak = max_or_nan(peak, fabsf(mean[j]));
  const float scale = warp_peak(peak) / 127;
  UNROLL for (int j = 0; j < 4; j++) mean[j] = mean[j] / scale + ROUNDER;
  const int word = lane % (QK_DIM / 4);
  for (int row = KEY_STEP + warp; row < KEY_STEP + 8; row += WARPS)
    store_shared(shared.result.keys().chunk(row, word / 4) + word % 4 * 4, low_bytes(mean[0], mean[1], mean[2], mean[3]));
  shared.result.group.header.mean_scale = scale;

  UNROLL for (int j = 0; j < 4; j++) {
    const float own = (mean[j] - ROUNDER) * scale;
    UNROLL for (int part = 0; part < QK_DIM / 16; part++) {
      const float centre = __shfl_sync(ALL_LANES, own, 4 * part + lane % 4);
      UNROLL for (int r = 0; r < 2; r++)
        if (valid[r]) x[element_of(2 * part + r, j)] -= centre;
    }
  }
}

// Loads 16 channels of the warp's values, transposed: words 0 and 1 hold four keys of one channel, and words 2 and 3 of
// the channel 8 further on. `kept` has the bits that stay in an even word and in an odd one.
DEV void load_channels(u32 (&words)[4], Tile<Element, 16, V_DIM, KEY_STEP> values, int part, const u32 (&kept)[2]) {
  ldmatrix_transposed(words, values.fragment(part));
  UNROLL for (int i = 0; i < 4; i++) words[i] &= kept[i % 2];
}

DEV float peak_of_values(Tile<Element, 16, V_DIM, KEY_STEP> values, const u32 (&kept)[2]) {
  u32 peaks = 0, words[4];
  UNROLL for (int part = 0; part < V_DIM / 16; part++) {
    load_channels(words, values, part, {kept[0] & 0x7fff7fff, kept[1] & 0x7fff7fff});
    UNROLL for (int i = 0; i < 4; i++) asm("max.u16x2 %0, %0, %1;" : "+r"(peaks) : "r"(words[i]));
  }
  const float2 pair = unpack<Element>(peaks);
  return max_or_nan(max_or_nan(pair.x, pair.y), SMALLEST_PEAK);
}

DEV void store_values(ValueTile to, Tile<Element, 16, V_DIM, KEY_STEP> values, const u32 (&kept)[2], float factor, int warp) {
  const auto narrow = [&](u32 word) {
    const float2 pair = unpack<Element>(word);
    return pack<e4m3>(pair.x * factor, pair.y * factor);
  };
  UNROLL for (int first = 0; first < V_DIM; first += 32) {
    u32 words[4], bytes[4];
    UNROLL for (int half = 0; half < 2; half++) {
      load_channels(words, values, first / 16 + half, kept);
      UNROLL for (int i = 0; i < 2; i++) bytes[2 * half + i] = narrow(words[2 * i]) | narrow(words[2 * i + 1]) << 16;
    }
    stmatrix(to.chunk(first + lane_index(), warp), bytes);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 16 / WARPS) void sparsetile_attention_quantize(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  const u32 keys_arrived = shared_address(shared.arrived), values_arrived = keys_arrived + 8;
  if (threadIdx.x == 0) barrier_init(keys_arrived, 1), barrier_init(values_arrived, 1), fence_async_proxy();
  check_values(p, shared.suspects);
  Step step;
  if (!find_group(p, shared.suspects, step)) return;
  if (threadIdx.x == 0) {
    barrier_expect(keys_arrived, sizeof(shared.keys)), barrier_expect(values_arrived, sizeof(shared.values));
    shared.keys.tile().load(p.k_map, step.key_box(p, step.position), keys_arrived);
    shared.values.tile().load(p.v_map, step.key_box(p, step.position), values_arrived);
  }
  const int warp = uniform(threadIdx.x / 32), lane = lane_index();
  const u32 valid_keys = find_valid_keys(p, step, shared, warp);
  const bool valid[2] = {(bool)(valid_keys >> lane / 4 & 1), (bool)(valid_keys >> (lane / 4 + 8) & 1)};
  const auto pair_mask = [&](int key) { return (valid_keys >> key & 1) * 0xffff | (valid_keys >> (key + 1) & 1) * 0xffff0000; };
  const u32 kept[2] = {pair_mask(lane % 4 * 2), pair_mask(lane % 4 * 2 + 8)};

  Operand<Element, QK_DIM> rows;
  Accumulator<QK_DIM> x;
  barrier_wait(keys_arrived, 0);
  load_operand(rows, shared.keys.tile().rows<16>(16 * warp));
  UNROLL for (int i = 0; i < QK_DIM / 4; i++) rows[i] = valid[i % 2] ? rows[i] : 0;
  rotate(rows, x);
  shared.sums[warp][lane] = sum_rows(x);
  __syncthreads();

  subtract_mean(x, valid, shared, warp);
  float key_peak = SMALLEST_PEAK;
  UNROLL for (int i = 0; i < QK_DIM / 2; i++) key_peak = max_or_nan(key_peak, fabsf(x[i]));
  const auto values = shared.values.tile().rows<16>(16 * warp);
  barrier_wait(values_arrived, 0);
  shared.peaks[warp] = {warp_peak(key_peak), warp_peak(peak_of_values(values, kept))};
  __syncthreads();

  const float2 peaks = shared.peaks[lane % WARPS];
  const float key_scale = warp_peak(peaks.x) / 127, value_scale = warp_peak(peaks.y) / LARGEST_E4M3, factor = 1 / key_scale;
  Group& group = shared.result.group;
  group.header.key_scale = key_scale, group.header.value_scale = value_scale;
  group.header.flags = __reduce_or_sync(ALL_LANES, shared.flags[lane % WARPS]);
  Operand<s8, QK_DIM> bytes;
  UNROLL for (int i = 0; i < QK_DIM / 8; i++) bytes[i] = word_of(x, i, [&](float y) { return fmaf(y, factor, ROUNDER); });
  store_operand(shared.result.keys().rows<16>(16 * warp), bytes);
  store_values(shared.result.values(), values, kept, 1 / value_scale, warp);
  fence_async_proxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    bulk_store(group_of(p, step), shared_address(&group), sizeof(Group));
    tma_commit(), tma_wait_read();
  }
}
