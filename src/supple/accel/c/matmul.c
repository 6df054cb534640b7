// The function of a `Matmul` step. It comes after `dense.h` and `sparse.h`.

// `p` holds three addresses, the sizes, and the strides of a and b. Rows are counted over all members.
EXPORT void supple_product(void *const *p, i64 start, i64 stop) {
  const i64 *n = (const i64 *)p + 3, rows = n[0], inner = n[1], columns = n[2];
  for (i64 count; start < stop; start += count) {
    i64 member = start / rows, row = start % rows;
    Left a = LEFT((float *)p[0], n[3], member, n[4], n[5]);
    Matrix b = {(float *)p[1] + member * n[6], n[7], n[8]}, out = {(float *)p[2] + start * columns, columns, 1};
    count = LEAST(LEAST(stop - start, rows - row), ROWS_AT_ONCE);
    a = left_from(a, row, 0);
    if (!multiply_sparse(a, b, out, count, inner, columns)) multiply(a, b, out, count, inner, columns);
  }
}
