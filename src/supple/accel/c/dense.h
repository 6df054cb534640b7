// Float32 matrix products, in the vector types that GCC and Clang share, for any strides.
// Each element is summed in the same order whatever rows a thread is given.
// With WINDOWS, the first operand has tables of places instead of strides. A convolution reads an image that way.

#if defined(__AVX512F__)
#define LANES 16
#define ROWS 8
#elif defined(__AVX__)
#define LANES 8
#define ROWS 6
#elif defined(__aarch64__)
#define LANES 4
#define ROWS 8
#else
#define LANES 4
#define ROWS 4
#endif
#define VECTORS 2  // a tile of ROWS x VECTORS vectors of the result stays in registers
#define COLUMNS (VECTORS * LANES)
#define DEPTH (WINDOWS ? 160 : 128)  // so that a panel stays in the first-level cache
#define ROWS_AT_ONCE (WINDOWS ? 512 : 256)  // so that they stay in the second-level cache while all panels pass

#define LEAST(a, b) ((a) < (b) ? (a) : (b))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Lanes __attribute__((vector_size(4 * LANES)));
typedef Vector Panel[DEPTH][VECTORS];
typedef struct { float *data; i64 down, across; } Matrix;

#define ZIP2(i) (i), (i) + LANES, (i) + 1, (i) + 1 + LANES
#if LANES == 16
#define ZIP(i) ZIP2(i), ZIP2((i) + 2), ZIP2((i) + 4), ZIP2((i) + 6)
#elif LANES == 8
#define ZIP(i) ZIP2(i), ZIP2((i) + 2)
#else
#define ZIP ZIP2
#endif
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define INTERLEAVE(a, b, first) __builtin_shufflevector(a, b, ZIP(first))
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define INTERLEAVE(a, b, first) __builtin_shuffle(a, b, (Lanes){ZIP(first)})
#endif

INLINE Matrix from(Matrix m, i64 row, i64 column) {
  return (Matrix){m.data + row * m.down + column * m.across, m.down, m.across};
}

#if WINDOWS
typedef struct { const float *data; const i64 *down, *across; } Left;
#define PLACE(table, i) (table)[i]
INLINE Left left_from(Left m, i64 row, i64 column) { return (Left){m.data, m.down + row, m.across + column}; }
#define LEFT(data, members, member, down, across) {data + ((const i64 *)members)[member], (i64 *)down, (i64 *)across}
#else
typedef Matrix Left;
#define PLACE(stride, i) ((stride) * (i))
#define left_from from
#define LEFT(data, members, member, down, across) {data + members * member, down, across}
#endif

// Interleaving the two halves of a block, log2(LANES) times over, swaps the bits of row and column.
INLINE void pack_transposed(Matrix b, Vector *to, int step) {
  Vector block[LANES], mixed[LANES];
  UNROLLED for (int j = 0; j < LANES; j++) block[j] = *(Unaligned *)from(b, 0, j).data;
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = INTERLEAVE(block[i], block[i + LANES / 2], 0);
      mixed[2 * i + 1] = INTERLEAVE(block[i], block[i + LANES / 2], LANES / 2);
    }
    UNROLLED for (int i = 0; i < LANES; i++) block[i] = mixed[i];
  }
  UNROLLED for (int k = 0; k < LANES; k++) to[k * step] = block[k];
}

// Copies [depth, columns] of `b` into a panel, with zeros past the last column.
static void pack(Matrix b, int depth, int columns, Panel panel) {
  for (int v = 0; v * LANES < columns; v++) {
    Matrix part = from(b, 0, v * LANES);
    int width = LEAST(columns - v * LANES, LANES), k = 0;
    if (width == LANES && b.across == 1)
      for (; k < depth; k++) panel[k][v] = *(Unaligned *)from(part, k, 0).data;
    else if (width == LANES && b.down == 1)
      for (; k + LANES <= depth; k += LANES) pack_transposed(from(part, k, 0), &panel[k][v], VECTORS);
    for (int rest = k; rest < depth; rest++) panel[rest][v] = (Vector){0};
    for (int j = 0; j < width && k < depth; j++)
      for (int rest = k; rest < depth; rest++) ((float *)&panel[rest][v])[j] = *from(part, rest, j).data;
  }
}

// A tile with fewer than ROWS rows computes its last one again, and drops the copies.
INLINE void multiply_tiles(Left a, Panel panel, Matrix out, i64 rows, int depth, int columns, int adds, int vectors) {
  for (i64 top = 0; top < rows; top += ROWS) {
    Vector sums[ROWS][VECTORS];
    const float *row[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
      row[i] = a.data + PLACE(a.down, LEAST(top + i, rows - 1));
      UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (Vector){0};
    }
    _Pragma("GCC unroll 4") for (i64 k = 0; k < depth; k++)
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += row[i][PLACE(a.across, k)] * panel[k][v];
    if (top + ROWS <= rows && columns == vectors * LANES) {
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++) {
          Unaligned *place = (Unaligned *)(out.data + (top + i) * out.down) + v;
          if (adds) sums[i][v] += *place;
          *place = sums[i][v];
        }
      continue;
    }
    union { Vector vectors[VECTORS]; float floats[COLUMNS]; } edge[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < vectors; v++) edge[i].vectors[v] = sums[i][v];
    for (int i = 0; i < LEAST(ROWS, rows - top); i++)
      for (int j = 0; j < columns; j++) {
        float *place = out.data + (top + i) * out.down + j;
        *place = adds ? *place + edge[i].floats[j] : edge[i].floats[j];
      }
  }
}

static void multiply(Left a, Matrix b, Matrix out, i64 rows, i64 inner, i64 all_columns) {
  Panel panel;
  for (i64 k = 0; k < inner; k += DEPTH)
    for (i64 j = 0; j < all_columns; j += COLUMNS) {
      int depth = LEAST(inner - k, DEPTH), columns = LEAST(all_columns - j, COLUMNS);
      pack(from(b, k, j), depth, columns, panel);
      if (columns > LANES)
        multiply_tiles(left_from(a, 0, k), panel, from(out, 0, j), rows, depth, columns, k > 0, VECTORS);
      else
        multiply_tiles(left_from(a, 0, k), panel, from(out, 0, j), rows, depth, columns, k > 0, 1);
    }
}
