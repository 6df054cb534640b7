// What emitted kernels call. The float32 functions have no branch and no table, so that loops over them vectorise;
// the tests hold them to within 4 units in the last place. It includes no header, which keeps compiling quick.

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define PICK(condition, a, b) _Generic((a) + (b), f32: pick_f32, f64: pick_f64, i64: pick_i64, i32: pick_i32)(condition, a, b)
#define MAX(a, b) PICK(((a) > (b)) | ((a) != (a)), a, b)  // a NaN wins, as in PyTorch
#define MIN(a, b) PICK(((a) < (b)) | ((a) != (a)), a, b)
#define TO_INTEGER(x) (i64) PICK(((x) > -9e18f) & ((x) < 9e18f), x, -9e18f)  // C leaves the rest undefined
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE i64 held_within(i64 index, i64 size) { return index < 0 ? 0 : index < size ? index : size - 1; }

INLINE i64 floor_remainder(i64 a, i64 b) {
  i64 rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE i64 floor_divide(i64 a, i64 b) {
  return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE f32 from_bits(i32 bits) { return (union { i32 bits; f32 x; }){bits}.x; }
INLINE i32 bits_of(f32 x) { return (union { f32 x; i32 bits; }){x}.bits; }

// By masks: of a `?:` the compiler may make a branch, and then give up on vectorising.
INLINE i32 pick_i32(i32 condition, i32 a, i32 b) { return (a & -condition) | (b & (condition - 1)); }
INLINE i64 pick_i64(i64 condition, i64 a, i64 b) { return (a & -condition) | (b & (condition - 1)); }
INLINE f32 pick_f32(i32 condition, f32 a, f32 b) { return from_bits(pick_i32(condition, bits_of(a), bits_of(b))); }
INLINE f64 pick_f64(i32 condition, f64 a, f64 b) { return condition ? a : b; }

// Of an array whose length is a multiple of 16. OpenMP would add its lanes one after another, which costs more than
// a short row does. The sums lie in vectors of the processor's own width: GCC keeps wider ones in memory.
#if defined(__AVX__)
#define SUM_LANES 8
#else
#define SUM_LANES 4
#endif
INLINE f32 sum_of(const f32 *terms, i64 count) {
  typedef f32 Sums __attribute__((vector_size(4 * SUM_LANES)));
  Sums sums[16 / SUM_LANES] = {0};
  _Pragma("GCC unroll 8") for (i64 i = 0; i < count; i += 16)
    _Pragma("GCC unroll 4") for (int part = 0; part < 16 / SUM_LANES; part++) sums[part] += ((const Sums *)(terms + i))[part];
#if SUM_LANES == 8
  typedef f32 Four __attribute__((vector_size(16)));
  Sums eight = sums[0] + sums[1];
  Four last = (Four){eight[0], eight[1], eight[2], eight[3]} + (Four){eight[4], eight[5], eight[6], eight[7]};
#else
  Sums last = (sums[0] + sums[2]) + (sums[1] + sums[3]);
#endif
  return (last[0] + last[2]) + (last[1] + last[3]);
}

#define LN2_HIGH 0.693359375f  // its products with small integers are exact
#define LN2_LOW -2.12194440e-4f
#define ROUNDER 12582912.0f  // 1.5 * 2^23: adding it rounds to an integer, which the lowest bits then hold

// Splits x into n ln 2 + r, and returns exp(r) - 1 by its series.
INLINE f32 reduced_expm1(f32 x, i32 *power) {
  f32 shifted = FMA(x, 1.44269504f, ROUNDER), n = shifted - ROUNDER;
  f32 r = FMA(n, -LN2_LOW, FMA(n, -LN2_HIGH, x));
  f32 tail = FMA(FMA(FMA(FMA(FMA(r, 1.f / 5040, 1.f / 720), r, 1.f / 120), r, 1.f / 24), r, 1.f / 6), r, 0.5f);
  *power = bits_of(shifted) - bits_of(ROUNDER);
  return FMA(r * r, tail, r);
}

INLINE f32 two_to(i32 power) { return from_bits((i32)((unsigned)(power + 127) << 23)); }

INLINE f32 exp_f32(f32 x) {
  i32 n;
  x = PICK(x < -105, -105, x);
  f32 near_one = 1 + reduced_expm1(PICK(x > 89, 89, x), &n);
  return near_one * two_to(n >> 1) * two_to(n - (n >> 1));  // in halves, to reach subnormals and infinity
}

INLINE f32 expm1_f32(f32 x) {
  i32 n;
  x = PICK(x < -20, -20, x);
  f32 rest = reduced_expm1(PICK(x > 89, 89, x), &n), quarter = two_to(n - 2);
  return PICK(n == 0, rest, 4 * FMA(rest, quarter, quarter - 0.25f));
}

INLINE f32 tanh_f32(f32 x) {
  i32 n;
  f32 size = __builtin_fabsf(x), rest = reduced_expm1(2 * PICK(size > 10, 10, size), &n);
  f32 grown = FMA(rest, two_to(n), two_to(n) - 1);
  return __builtin_copysignf(grown / (grown + 2), x);
}

// With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
INLINE f32 log_f32(f32 x) {
  i32 is_subnormal = x < 0x1p-126f, bits = bits_of(x * PICK(is_subnormal, 0x1p24f, 1)) - bits_of(0.70710678f);
  f32 n = (bits >> 23) - 24 * is_subnormal, m = from_bits((bits & 0x7fffff) + bits_of(0.70710678f));
  f32 s = (m - 1) / (m + 1), z = s * s;
  f32 series = FMA(FMA(FMA(FMA(z, 2.f / 9, 2.f / 7), z, 2.f / 5), z, 2.f / 3), z * s, 2 * s);
  f32 special = PICK(x == 0, -INFINITE, PICK(x < 0, NOT_A_NUMBER, x));
  return PICK((x > 0) & (x < INFINITE), FMA(n, LN2_HIGH, FMA(n, LN2_LOW, series)), special);
}

INLINE f32 log1p_f32(f32 x) {
  f32 u = 1 + x, lost = (x - (u - 1)) / u;  // what rounding took from u
  return log_f32(u) + PICK((u > 0) & (u < 0x1p24f), lost, 0);
}

#define fabs_f32 __builtin_fabsf
#define fabs_f64 __builtin_fabs
#define sqrt_f32 __builtin_sqrtf
#define sqrt_f64 __builtin_sqrt
#define floor_f32 __builtin_floorf
#define floor_f64 __builtin_floor
#define ceil_f32 __builtin_ceilf
#define ceil_f64 __builtin_ceil
#define pow_f32 __builtin_powf
#define pow_f64 __builtin_pow
#define sin_f32 __builtin_sinf
#define sin_f64 __builtin_sin
#define cos_f32 __builtin_cosf
#define cos_f64 __builtin_cos
#define erf_f32 __builtin_erff
#define erf_f64 __builtin_erf
#define erfc_f32 __builtin_erfcf
#define erfc_f64 __builtin_erfc
#define exp_f64 __builtin_exp
#define expm1_f64 __builtin_expm1
#define log_f64 __builtin_log
#define log1p_f64 __builtin_log1p
#define tanh_f64 __builtin_tanh
