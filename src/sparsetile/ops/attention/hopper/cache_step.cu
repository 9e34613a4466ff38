// A decoding step on short sequences, in one small kernel that needs no plan. docs/design/cache-kernels.md says why.
//
// A cluster takes one sequence's KV head, and its warps take turns at runs of 16 keys, which go straight from global memory
// to registers. Keys are the 16 rows of a GEMM, and the queries of the group's heads its 8 columns. A GEMM may sum in any
// order, so a lane's 16 bytes of a key serve as they lie, and its queries are read in the same order.
#include "cache_request.cuh"
#include "cluster.cuh"

constexpr int WARPS = 8, ROWS = 8, LARGEST_CLUSTER = 8;
using Stored = Conditional<FP8, e4m3, Element>;
constexpr int CHUNK = 16 / sizeof(Stored), PAIRS = CHUNK / 2;  // the elements of a lane's load
constexpr int K_CHUNKS = QK_DIM / CHUNK / 4, V_CHUNKS = (V_DIM / CHUNK + 7) / 8;  // that a lane reads of one key
constexpr int COLUMNS = 8 * V_CHUNKS * CHUNK;
static_assert(V_DIM <= 128, "a warp adds up a row, four columns in each lane");

constexpr char F16_TYPES[] = "k16.row.col.f32.f16.f16.f32", BF16_TYPES[] = "k16.row.col.f32.bf16.bf16.f32";
DEV void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8%10 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "C"(BF16 ? (const char*)BF16_TYPES : (const char*)F16_TYPES));
}

// Zeros unless it is `wanted`.
DEV uint4 read_chunk(const void* address, bool wanted) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(address), "r"((int)wanted));
  return v;
}

DEV u32 pair_of(uint4 chunk, int index) {
  if (FP8) chunk = index < 4 ? widen_to_f16(chunk.x, chunk.y) : widen_to_f16(chunk.z, chunk.w);
  return index % 4 == 0 ? chunk.x : index % 4 == 1 ? chunk.y : index % 4 == 2 ? chunk.z : chunk.w;
}

// What each warp has summed, and then the block.
struct Sums {
  alignas(16) float values[WARPS + 1][ROWS][COLUMNS + 4];
  Weight weights[WARPS + 1][ROWS];
};

// Lane 4 g + t reads query g, the keys g and g + 8, and the values 2 t, 2 t + 1, 2 t + 8 and 2 t + 9. It holds the scores
// and the sums of the queries 2 t and 2 t + 1.
class Warp {
 public:
  DEV Warp(const Params& params, const Request& own, int sequence, int kv_head)
      : p(params), request(own), sequence(sequence), kv_head(kv_head), g(lane_index() / 4), t(lane_index() % 4) {}

  DEV void attend(int turn, int turns) {
    const int end = request.start + request.keys, left = p.left < 0 ? NO_BOUND : p.left;
    const int begin = max(request.start, end - request.queries - left);
    int position = (begin & -16) + 16 * turn;
    if (position >= end || !request.keys) return;
    i64 page = read_page(p, sequence, entry_of(p, position));
    read_queries();
    int lowest[2], highest[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int token = token_of(2 * t + r), diagonal = end - request.queries + token;
      lowest[r] = max(diagonal - left, request.start), highest[r] = token < request.queries ? min(diagonal + p.right, end - 1) : -1;
    }
    for (; position < end; position += 16 * turns) {
      const bool exists = (u64)page < p.page_count;
      const int slot = position - entry_of(p, position) * p.page_size;
      const auto is_stored = [&](int key) { return exists && position + key >= begin && position + key < end; };
      uint4 keys[2][K_CHUNKS], values[4][V_CHUNKS];
      const Stored* k = (const Stored*)p.k_data + page * p.k_page_stride + (slot + g) * p.k_token_stride + kv_head * p.k_head_stride;
      const Stored* v = (const Stored*)p.v_data + page * p.v_page_stride + (slot + 2 * t) * p.v_token_stride + kv_head * p.v_head_stride;
      UNROLL for (int i = 0; i < 2 * K_CHUNKS; i++) {
        const int ahead = i / K_CHUNKS * 8, column = (t + i % K_CHUNKS * 4) * CHUNK;
        keys[i / K_CHUNKS][i % K_CHUNKS] = read_chunk(k + ahead * p.k_token_stride + column, is_stored(g + ahead) && column < p.key_dim);
      }
      UNROLL for (int i = 0; i < 4 * V_CHUNKS; i++) {
        const int own = i / V_CHUNKS, ahead = own % 2 + own / 2 * 8, column = (g + i % V_CHUNKS * 8) * CHUNK;
        values[own][i % V_CHUNKS] = read_chunk(v + ahead * p.v_token_stride + column, is_stored(2 * t + ahead) && column < p.value_dim);
      }
      page = read_page(p, sequence, entry_of(p, min(position + 16 * turns, end - 1)));

      float scores[4] = {};
      UNROLL for (int i = 0; i < K_CHUNKS * PAIRS; i += 2) {
        const auto key = [&](int half, int pair) { return pair_of(keys[half][pair / PAIRS], pair % PAIRS); };
        mma(scores, key(0, i), key(1, i), key(0, i + 1), key(1, i + 1), queries[i], queries[i + 1]);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        const int key = position + g + i / 2 * 8;
        const bool seen = key >= lowest[i % 2] && key <= highest[i % 2];
        float score = scores[i] * factors[i % 2];
        if (SOFTCAP) score = fast_tanh(score * (p.scale / softcap(p)));
        scores[i] = !seen ? -INF : exists ? score * to_exponent(p) : NOT_A_NUMBER;
        if (seen && !exists) *p.bad_pages = 1;
      }
      absorb(scores, values);
    }
  }

  DEV void write(Sums& sums, int warp) const {
    UNROLL for (int r = 0; r < 2; r++) {
      float total = weights[r].total;
      UNROLL for (int distance = 4; distance < 32; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
      if (g == 0) sums.weights[warp][2 * t + r] = {total, weights[r].exponent};
      UNROLL for (int i = 0; i < V_CHUNKS * PAIRS; i += 2) {
        float* to = &sums.values[warp][2 * t + r][(g + i / PAIRS * 8) * CHUNK + i % PAIRS * 2];
        *(float4*)to = {out[i][r], out[i][2 + r], out[i + 1][r], out[i + 1][2 + r]};
      }
    }
  }

 private:
  const Params& p;
  const Request& request;
  const int sequence, kv_head, g, t;
  u32 queries[K_CHUNKS * PAIRS];
  float factors[2] = {1.f, 1.f};  // turn the GEMM's sums into q.k
  float out[V_CHUNKS * PAIRS][4] = {};
  Weight weights[2] = {{0.f, -INF}, {0.f, -INF}};  // The totals are this lane's part.

  DEV int token_of(int row) const { return row * p.pack_inverse >> 16; }

  DEV void read_queries() {
    const int token = token_of(g);
    const Result* row = (const Result*)p.q_data + row_offset(p, p.q_strides, request, token, (kv_head - token) * p.pack + g);
    UNROLL for (int i = 0; i < K_CHUNKS * PAIRS; i += 4) {
      const int column = (t + i / PAIRS * 4) * CHUNK + i % PAIRS * 2;
      const uint4 chunk = read_chunk(row + column, token < request.queries && column < p.key_dim);
      queries[i] = chunk.x, queries[i + 1] = chunk.y, queries[i + 2] = chunk.z, queries[i + 3] = chunk.w;
    }
    if (FP8) factors[0] = factors[1] = k_scale_of(p, kv_head);
    if constexpr (QueryRange::NEEDED) {
      QueryRange range;
      UNROLL for (u32 pair : queries) range.include(pair);
      const float divisor = range.close();
      UNROLL for (u32& pair : queries) pair = range.narrow(pair);
      UNROLL for (int r = 0; r < 2; r++) factors[r] *= __shfl_sync(ALL_LANES, divisor, 4 * (2 * t + r));
    }
  }

  DEV void absorb(float (&scores)[4], const uint4 (&values)[4][V_CHUNKS]) {
    float corrections[2];
    UNROLL for (int r = 0; r < 2; r++) {
      float top = fmaxf(weights[r].exponent, fmaxf(scores[r], scores[2 + r]));
      UNROLL for (int distance = 4; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
      const float shift = top == -INF ? 0.f : top;
      corrections[r] = exp_of(weights[r].exponent - shift);
      scores[r] = exp_of(scores[r] - shift), scores[2 + r] = exp_of(scores[2 + r] - shift);
      weights[r] = {fmaf(weights[r].total, corrections[r], scores[r] + scores[2 + r]), top};
    }
    const u32 low = transpose_pairs(pack<Element>(scores[0], scores[1])), high = transpose_pairs(pack<Element>(scores[2], scores[3]));
    UNROLL for (int i = 0; i < V_CHUNKS * PAIRS; i++) {
      // One column of two keys.
      const auto column = [&](int key, u32 selector) {
        return __byte_perm(pair_of(values[key][i / PAIRS], i % PAIRS), pair_of(values[key + 1][i / PAIRS], i % PAIRS), selector);
      };
      UNROLL for (int j = 0; j < 4; j++) out[i][j] *= corrections[j % 2];
      mma(out[i], column(0, 0x5410), column(0, 0x7632), column(2, 0x5410), column(2, 0x7632), low, high);
    }
  }
};

// Warp w writes row w of a request. One without keys may have more rows, which are all alike.
DEV void store(const Params& p, const Request& request, bool is_sequence, int kv_head, const Sum& sum) {
  NO_UNROLL for (u32 row = threadIdx.x / 32; row < request.queries * p.pack; row += WARPS) {
    const int token = row / p.pack, head = kv_head * p.pack + row % p.pack;
    float sink = p.sink_logits && is_sequence ? __ldg(p.sink_logits + head) * LOG2_E : -INF;
    if (request.bad || (is_sequence && has_bad_scale(p, kv_head))) sink = NOT_A_NUMBER;
    const float v_scale = FP8 && is_sequence ? v_scale_of(p, kv_head) : 1.f;
    sum.store(p, row_offset(p, p.result_strides, request, token, head), lse_offset(p, request, token, head), 4 * lane_index(), sink, v_scale);
  }
}

// A cluster has `p.blocks` blocks.
extern "C" __global__ __launch_bounds__(32 * WARPS, 2) void sparsetile_attention_cache_step(const __grid_constant__ Params p) {
  __shared__ Suspects suspects;
  __shared__ Sums sums;
  const u32 rank = blockIdx.x % p.blocks, kv_head = blockIdx.x / p.blocks % p.kv_heads, sequence = blockIdx.x / p.blocks / p.kv_heads;
  const int warp = threadIdx.x / 32, column = min(4 * lane_index(), V_DIM - 4);
  // Each of these would otherwise wait for the read before it.
  prefetch_to_l1(index_address(p.cache_seqlens, sequence, p.wide_seqlens));
  if (p.page_size) prefetch_page(p, sequence, min(16 * (int)(rank * WARPS + warp), p.max_seqlen_k - 1));
  const Request guess = {1, p.cu_seqlens_q ? min((int)sequence * p.max_seqlen_q + 1, p.tokens_q) : (int)sequence};
  if (warp < p.pack && column < p.key_dim)
    prefetch_to_l1((const Result*)p.q_data + row_offset(p, p.q_strides, guess, 0, kv_head * p.pack + warp) + column);
  check_values(p, suspects);
  Request request = read_request(p, suspects, sequence);
  Warp own(p, request, sequence, kv_head);
  own.attend(rank * WARPS + warp, p.blocks * WARPS);
  own.write(sums, warp);
  __syncthreads();

  Sum sum;
  UNROLL for (int other = 0; other < WARPS; other++) sum.add({sums.weights[other][warp], *(float4*)&sums.values[other][warp][column]});
  if (p.blocks > 1) {
    float4& values = *(float4*)&sums.values[WARPS][warp][column];
    Weight& weight = sums.weights[WARPS][warp];
    values = sum.values, weight = sum.weight;
    cluster_sync();
    Sum others[LARGEST_CLUSTER - 1];
    UNROLL for (int other = 1; other < LARGEST_CLUSTER; other++)
      if (rank == 0 && other < p.blocks && warp < request.queries * p.pack)
        others[other - 1] = {*in_block(other, &weight), *in_block(other, &values)};
    UNROLL for (const Sum& other : others) sum.add(other);
  }
  // The first sequence's blocks also write the packed tokens before all sequences, and those after them.
  const int rounds = rank ? 0 : p.cu_seqlens_q && sequence == 0 ? 3 : 1;
  NO_UNROLL for (int round = 0; round < rounds; round++) {
    if (round) request = read_request(p, suspects, round == 1 ? -1 : p.batch), sum = {};
    store(p, request, !round, kv_head, sum);
  }
  if (FP8 && sequence == 0) note_bad_scales(p, kv_head);
  if (p.blocks > 1) cluster_meet();  // Shared memory must outlive the first block's reads, all of which it has stored by now.
}
