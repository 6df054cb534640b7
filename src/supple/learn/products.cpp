// Float32 matrix products with AVX-512, for the sizes of an update. `products.py` says when and why.
// Each element is summed in the same order whatever the number of threads.

#include <immintrin.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>

namespace {

constexpr int LANES = 16;
constexpr int ROWS = 8, VECTORS = 2, COLUMNS = VECTORS * LANES;  // a tile of the result, which stays in registers
constexpr int DEPTH = 256;                                       // so that a panel stays in the first-level cache
constexpr int64_t WORTH_THREADS = 200'000;

struct Matrix {
  float* data;
  int64_t down, across;  // strides

  Matrix from(int64_t row, int64_t column) const { return {data + row * down + column * across, down, across}; }
};

using Panel = __m512[DEPTH][VECTORS];

__mmask16 first_lanes(int64_t count) { return (1u << std::clamp<int64_t>(count, 0, LANES)) - 1; }

// Interleaving the two halves of the block, four times over, swaps the bits of row and column.
inline void transpose(__m512 (&block)[LANES]) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
  for (int round = 0; round < 4; round++) {
    __m512 mixed[LANES];
    for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = _mm512_permutex2var_ps(block[i], low, block[i + LANES / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(block[i], high, block[i + LANES / 2]);
    }
    for (int i = 0; i < LANES; i++) block[i] = mixed[i];
  }
}

// Copies [depth, columns] of `b` into a panel, with zeros past the last column.
void pack(Matrix b, int depth, int columns, Panel& panel) {
  for (int v = 0; v * LANES < columns; v++) {
    const int width = std::min(columns - v * LANES, LANES);
    if (b.across == 1) {
      for (int k = 0; k < depth; k++)
        panel[k][v] = _mm512_maskz_loadu_ps(first_lanes(width), b.from(k, v * LANES).data);
    } else if (b.down == 1) {
      for (int k = 0; k < depth; k += LANES) {
        __m512 block[LANES];
        for (int j = 0; j < LANES; j++)
          block[j] = _mm512_maskz_loadu_ps(j < width ? first_lanes(depth - k) : 0, b.from(k, v * LANES + j).data);
        transpose(block);
        for (int j = 0; j < LANES; j++) panel[k + j][v] = block[j];
      }
    } else {
      for (int k = 0; k < depth; k++) {
        panel[k][v] = _mm512_setzero_ps();
        for (int j = 0; j < width; j++) panel[k][v][j] = *b.from(k, v * LANES + j).data;
      }
    }
  }
}

template <int Rows, int Vectors>
void multiply_tile(Matrix a, const Panel& panel, Matrix out, int depth, int columns, bool adding) {
  __m512 sums[Rows][Vectors] = {};
  for (int k = 0; k < depth; k++)
    for (int i = 0; i < Rows; i++)
      for (int v = 0; v < Vectors; v++)
        sums[i][v] = _mm512_fmadd_ps(_mm512_set1_ps(*a.from(i, k).data), panel[k][v], sums[i][v]);
#pragma GCC unroll 8  // or the sums would live in memory
  for (int i = 0; i < Rows; i++)
    for (int v = 0; v < Vectors; v++) {
      float* place = out.from(i, 0).data + v * LANES;
      const __mmask16 lanes = first_lanes(columns - v * LANES);
      _mm512_mask_storeu_ps(place, lanes, adding ? sums[i][v] + _mm512_maskz_loadu_ps(lanes, place) : sums[i][v]);
    }
}

template <int Vectors>
void multiply_panel(Matrix a, const Panel& panel, Matrix out, int64_t rows, int depth, int columns, bool adding) {
  int64_t i = 0;
  for (; i + ROWS <= rows; i += ROWS)
    multiply_tile<ROWS, Vectors>(a.from(i, 0), panel, out.from(i, 0), depth, columns, adding);
  for (; i < rows; i++) multiply_tile<1, Vectors>(a.from(i, 0), panel, out.from(i, 0), depth, columns, adding);
}

void multiply(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t inner, int64_t all_columns) {
  Panel panel;
  for (int64_t k = 0; k < inner; k += DEPTH)
    for (int64_t j = 0; j < all_columns; j += COLUMNS) {
      const int depth = std::min<int64_t>(inner - k, DEPTH), columns = std::min<int64_t>(all_columns - j, COLUMNS);
      pack(b.from(k, j), depth, columns, panel);
      const auto kernel = columns > LANES ? multiply_panel<VECTORS> : multiply_panel<1>;
      kernel(a.from(0, k), panel, out.from(0, j), rows, depth, columns, k > 0);
    }
}

// A tensor of [member, row, column].
struct Stack {
  float* data;
  int64_t *sizes, *strides;

  explicit Stack(AtenTensorHandle tensor) {
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
  }

  Matrix operator[](int64_t member) const { return {data + member * strides[0], strides[1], strides[2]}; }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle left, AtenTensorHandle right, int64_t threads,
                                                 AtenTensorHandle* result) {
  const Stack a(left), b(right);
  const int64_t members = a.sizes[0], rows = a.sizes[1], inner = a.sizes[2], columns = b.sizes[2];
  const int64_t sizes[] = {members, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
    return AOTI_TORCH_FAILURE;
  const Stack out(*result);
  const int64_t multiplications = members * rows * inner * std::max<int64_t>(columns, LANES);

  // A thread takes a run of rows, as in Inductor's loops before and after, so that they stay in its core's cache.
#pragma omp parallel num_threads(threads) if (multiplications > WORTH_THREADS)
  {
    const int64_t tiles = (members * rows + ROWS - 1) / ROWS, thread = omp_get_thread_num();
    const int64_t end = std::min(tiles * (thread + 1) / omp_get_num_threads() * ROWS, members * rows);
    for (int64_t start = tiles * thread / omp_get_num_threads() * ROWS, count; start < end; start += count) {
      const int64_t member = start / rows, row = start % rows;
      count = std::min(end - start, rows - row);
      multiply(a[member].from(row, 0), b[member], out[member].from(row, 0), count, inner, columns);
    }
  }
  return AOTI_TORCH_SUCCESS;
}
