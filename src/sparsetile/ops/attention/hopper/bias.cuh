// A float bias on its way to a step's scores, and its gradient on the way back. BIAS is the size of its elements, or 0.
//
// In the accumulator's order a warp's load would touch eight cache lines for 128 bytes. So where there is room, each warp
// copies its patch of an aligned 16-bit bias to shared memory while the GEMMs run, and reads it with ldmatrix. Any other
// bias is read element by element, with any strides.
#pragma once
#include "problem.cuh"
#include "tile.cuh"

// A warp's copy of 16 rows of COLS scores.
template <int COLS> struct alignas(BIAS_STAGED ? 128 : 1) BiasStage {
  char bytes[BIAS_STAGED ? 32 * COLS : 1];
};

DEV const char* bias_at(const Params& p, const Step& step, int query, int key) {
  return p.bias + (step.plane(p.bias_strides) + (i64)query * p.bias_query_stride + (i64)key * p.bias_key_stride) * BIAS;
}

// The producer's warp calls this a few steps ahead, so that the consumers find the bias in L2.
template <int QUERIES, int KEYS> DEV void prefetch_bias(const Params& p, const Step& step, int query, int key) {
  if (!BIAS || p.bias_key_stride != 1 || !p.bias_query_stride) return;
  constexpr int LINES = KEYS * BIAS > 128 ? KEYS * BIAS / 128 : 1, ROWS = 32 / LINES;
  query += lane_index() / LINES, key += lane_index() % LINES * (KEYS / LINES);
  const char* line = bias_at(p, step, query, key);
  const int rows = key < step.keys ? step.queries - query : 0;
  NO_UNROLL for (int row = 0; row < QUERIES; row += ROWS, line += (i64)ROWS * BIAS * p.bias_query_stride)
    if (row < rows) prefetch_to_l2(line);
}

// The bias of a warp's 16 rows and COLS columns. With KEY_ROWS, rows are keys. Past a sequence's end it is zero.
template <bool KEY_ROWS, int COLS> struct BiasPatch {
  const Params& p;
  const Step& step;
  int first_row, first_column;
  u32 stage;

  // Comes before `read`, and as early as can be.
  DEV void request() const {
    if (!BIAS_STAGED || !p.bias_aligned) return;
    constexpr int CHUNKS = KEY_ROWS ? 2 : COLS / 8, QUERIES = KEY_ROWS ? COLS : 16;  // a chunk holds 8 keys
    const int chunk = lane_index() % CHUNKS, own = lane_index() / CHUNKS;
    const int query = (KEY_ROWS ? first_column : first_row) + own, key = (KEY_ROWS ? first_row : first_column) + 8 * chunk;
    const int bytes = min(max(2 * (step.keys - key), 0), 16), queries = step.queries - query;
    const char* from = bias_at(p, step, query, key & -8);  // An EMPTY step may start anywhere, and reads nothing.
    __syncwarp();  // All lanes have read the patch before.
    UNROLL for (int i = 0; i < QUERIES; i += 32 / CHUNKS, from += 32ll / CHUNKS * BIAS * p.bias_query_stride) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                   ::"r"(address(own + i, chunk)), "l"(from), "r"(i < queries ? bytes : 0) : "memory");
    }
  }

  // A staged bias in registers. Shared memory answers slowly while GEMMs run, so `read` is best called before their end.
  struct Pairs {
    u32 words[BIAS_STAGED ? COLS / 4 : 1];
  };

  DEV Pairs read() const {
    Pairs pairs = {};
    if constexpr (BIAS_STAGED) {
      if (p.bias_aligned) {
        await_copies();
        __syncwarp();
        const int lane = lane_index();
        UNROLL for (int k = 0; k < COLS / 16; k++) {
          if (KEY_ROWS) ldmatrix_transposed(pairs.words + 4 * k, address(16 * k + lane / 16 * 8 + lane % 8, lane / 8 % 2));
          else ldmatrix(pairs.words + 4 * k, address(lane % 16, 2 * k + lane / 16));
        }
      } else {
        const auto elements = own_bias();
        UNROLL for (int i = 0; i < COLS / 4; i++) pairs.words[i] = elements.read(2 * i) | elements.read(2 * i + 1) << 16;
      }
    }
    return pairs;
  }

  // Replaces each score of COUNT pieces of 16 columns by `add(score, bias)`.
  template <int COUNT, class Add> DEV void add_to(float (&s)[COLS / 2], const Pairs& pairs, int first_piece, Add add) const {
    const auto elements = own_bias();
    UNROLL for (int i = 8 * first_piece; i < 8 * (first_piece + COUNT); i++) {
      if constexpr (BIAS_STAGED) s[i] = add(s[i], i % 2 ? unpack<Element>(pairs.words[i / 2]).y : unpack<Element>(pairs.words[i / 2]).x);
      else if constexpr (BIAS == 2) s[i] = add(s[i], unpack<Element>(elements.read(i)).x);
      else s[i] = add(s[i], elements.read(i));
    }
  }

  // Adds the scores' gradients to the bias's, for the k-th 16 columns. Rows are keys.
  DEV void add_gradients(const float (&values)[8], int k) const {
    const auto elements = own_elements(p.grad_bias, p.grad_bias_strides, p.grad_bias_query_stride, p.grad_bias_key_stride);
    if (p.grad_bias_query_stride) {
      UNROLL for (int i = 0; i < 8; i++)
        if (elements.has(8 * k + i)) atomicAdd(elements[8 * k + i], values[i]);
      return;
    }
    UNROLL for (int half = 0; half < 2; half++) {  // Queries past the end have gradients of zero.
      const float sum = quad_sum(values[2 * half] + values[2 * half + 1] + values[2 * half + 4] + values[2 * half + 5]);
      if (lane_index() % 4 == 0 && elements.has(2 * half)) atomicAdd(elements[2 * half], sum);
    }
  }

 private:
  // Where this thread's elements lie in a tensor of pairs.
  template <class T> struct Elements {
    T* rows[2];
    int columns[2];  // in each row
    u32 column_stride;

    DEV bool has(int i) const { return column_offset(i) < columns[row_half(i)]; }
    DEV T* operator[](int i) const {
      T* element;  // The compiler would turn the product into a chain of 64-bit additions.
      asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(element) : "r"(column_stride), "r"(column_offset(i) * (int)sizeof(T)), "l"(rows[row_half(i)]));
      return element;
    }
    DEV auto read(int i) const { return has(i) ? __ldg((*this)[i]) : 0; }
  };

  template <class T> DEV Elements<T> own_elements(T* data, longlong3 strides, u32 query_stride, u32 key_stride) const {
    const int row = first_row + lane_index() / 4, column = first_column + lane_index() % 4 * 2;
    const int rows = (KEY_ROWS ? step.keys : step.queries) - row, columns = (KEY_ROWS ? step.queries : step.keys) - column;
    const u64 row_stride = KEY_ROWS ? key_stride : query_stride;
    const u32 column_stride = KEY_ROWS ? query_stride : key_stride;
    T* first = data + step.plane(strides) + row * row_stride + (u64)column * column_stride;
    return {{first, first + 8 * row_stride}, {rows > 0 ? columns : 0, rows > 8 ? columns : 0}, column_stride};
  }

  using Stored = const Conditional<BIAS == 4, float, u16>;
  DEV Elements<Stored> own_bias() const { return own_elements((Stored*)p.bias, p.bias_strides, p.bias_query_stride, p.bias_key_stride); }

  // Of a query's chunk in the stage. Both layouts keep the copies and ldmatrix free of bank conflicts.
  DEV u32 address(int query, int chunk) const {
    return stage + 16 * (KEY_ROWS ? chunk * COLS + (query ^ 4 * chunk) : query * (COLS / 8) + (chunk ^ query % 8));
  }
};
