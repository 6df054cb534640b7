// A product that skips the zeros of its first operand. After a ReLU, half of the entries or more are zero.
// It adds what is left in the order of `multiply`, so no result depends on which of the two is taken.
// Each term loads its own weights, which pays with AVX2. It has not been timed with other vectors.

#if defined(__AVX2__) && LANES == 8 && !WINDOWS

#define BLOCK 64  // columns whose sums fill the registers; and rows of `b` at a time, one for each bit of a mark
#define WIDE (BLOCK / LANES)
#define MOST_BLOCKS 8
#define DENSEST 0.65f

// Bit k is set where entry k is not zero.
INLINE u64 mark_row(const float *row) {
  u64 mark = 0;
  UNROLLED for (int v = 0; v < WIDE; v++)
    mark |= (u64)__builtin_ia32_movmskps256((Vector)(((const Unaligned *)row)[v] != 0)) << v * LANES;
  return mark;
}

// The same for LANES rows that lie side by side.
INLINE void mark_rows(Matrix a, u64 *marks) {
  Lanes low = {0}, high = {0};
  for (int k = BLOCK / 2 - 1; k >= 0; k--) {
    low = 2 * low - (*(Unaligned *)from(a, 0, k).data != 0);
    high = 2 * high - (*(Unaligned *)from(a, 0, k + BLOCK / 2).data != 0);
  }
  for (int i = 0; i < LANES; i++) marks[i] = (unsigned)low[i] | (u64)(unsigned)high[i] << BLOCK / 2;
}

// Returns whether few enough entries are marked.
INLINE int mark(Matrix a, i64 rows, i64 inner, u64 (*marks)[ROWS_AT_ONCE]) {
  for (i64 k = 0, count = 0; k < inner; k += BLOCK, marks++) {
    if (a.across == 1)
      for (i64 i = 0; i < rows; i++) (*marks)[i] = mark_row(from(a, i, k).data);
    else
      for (i64 i = 0; i < rows; i += LANES) mark_rows(from(a, LEAST(i, rows - LANES), k), *marks + LEAST(i, rows - LANES));
    for (i64 i = 0; i < rows; i++) count += __builtin_popcountll((*marks)[i]);
    if (count > DENSEST * rows * (k + BLOCK)) return 0;
  }
  return 1;
}

// Returns whether all of it is finite. Otherwise even a zero's term would count.
INLINE int pack_block(Matrix b, Vector (*panel)[WIDE]) {
  Vector zeros[WIDE] = {0};
  for (int k = 0; k < BLOCK && b.across != 1; k += LANES)
    for (int v = 0; v < WIDE; v++) pack_transposed(from(b, k, v * LANES), &panel[k][v], WIDE);
  for (int k = 0; k < BLOCK; k++)
    UNROLLED for (int v = 0; v < WIDE; v++) {
      if (b.across == 1) panel[k][v] = ((Unaligned *)from(b, k, 0).data)[v];
      zeros[v] += 0 * panel[k][v];
    }
  UNROLLED for (int v = 1; v < WIDE; v++) zeros[0] += zeros[v];
  return !__builtin_ia32_movmskps256((Vector)(zeros[0] != 0));
}

// Returns 0 where the product is left to `multiply`.
static int multiply_sparse(Matrix a, Matrix b, Matrix out, i64 rows, i64 inner, i64 columns) {
  int fits = !(inner % BLOCK) && inner <= MOST_BLOCKS * BLOCK && !(columns % BLOCK) && rows >= 2 * LANES;
  u64 marks[MOST_BLOCKS][ROWS_AT_ONCE];
  if (!fits || (a.across != 1 && a.down != 1) || (b.across != 1 && b.down != 1) || !mark(a, rows, inner, marks)) return 0;
  Vector panel[BLOCK][WIDE], unfinished[ROWS_AT_ONCE][WIDE];
  for (i64 j = 0; j < columns; j += BLOCK)
    for (i64 k = 0; k < inner; k += BLOCK) {
      if (!pack_block(from(b, k, j), panel)) return 0;
      int begins = k % DEPTH == 0, ends = (k + BLOCK) % DEPTH == 0 || k + BLOCK == inner;
      for (i64 i = 0; i < rows; i++) {
        Vector sums[WIDE] = {0};
        if (!begins) UNROLLED for (int v = 0; v < WIDE; v++) sums[v] = unfinished[i][v];
        const float *row = from(a, i, k).data;
        for (u64 left = marks[k / BLOCK][i]; left; left &= left - 1) {
          const i64 next = __builtin_ctzll(left);
          const Vector *weights = panel[next];
          __asm__("" : "+r"(weights));  // or each load has an address of two registers, which Intel's decoders split
          UNROLLED for (int v = 0; v < WIDE; v++) sums[v] += row[next * a.across] * weights[v];
        }
        Unaligned *place = ends ? (Unaligned *)from(out, i, j).data : unfinished[i];
        if (ends && k >= DEPTH) UNROLLED for (int v = 0; v < WIDE; v++) sums[v] += place[v];
        UNROLLED for (int v = 0; v < WIDE; v++) place[v] = sums[v];
      }
    }
  return 1;
}

#else
#define multiply_sparse(...) 0
#endif
