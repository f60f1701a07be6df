#include "core.h"

/* The FFT of a real frame, as a complex one of half the size on 32-bit values. Each stage halves its values. */
typedef struct {
    int32_t re, im;
} bt_complex;

/* Times exp(-i angle) / 2. `turn` has the cosine and the sine. */
BT_KERNEL bt_complex bt_turned(bt_complex x, const int32_t *turn) {
    const int32_t cosine = turn[0], sine = turn[1];
    int32_t negated = -x.re;
    BT_PIN(negated); /* or the compiler subtracts, which takes two more instructions than a multiply-accumulate */
    const bt_complex y = {(int32_t)(((int64_t)x.re * cosine + (int64_t)x.im * sine) >> 32),
                          (int32_t)(((int64_t)x.im * cosine + (int64_t)negated * sine) >> 32)};
    return y;
}

BT_KERNEL bt_complex bt_halved(bt_complex x) {
    const bt_complex y = {x.re >> 1, x.im >> 1};
    return y;
}

/* Join each four transforms of `span` values. `circle` has `size` angles. */
BT_KERNEL void bt_radix_four(bt_complex *values, int32_t size, int32_t span, const int32_t *circle) {
    const int32_t step = 2 * (size / (4 * span));
    BT_ROLLED for (int32_t at = 0; at < span * step; at += step, ++values) {
        BT_ROLLED for (int32_t block = 0; block < size / 2; block += 4 * span) {
            bt_complex *const x = values + block;
            const bt_complex b = span > 1 ? bt_turned(x[span], circle + at) : bt_halved(x[span]);
            const bt_complex d = span > 1 ? bt_turned(x[3 * span], circle + 3 * at) : bt_halved(x[3 * span]);
            const bt_complex odd = {b.re + d.re, b.im + d.im}, cross = {b.im - d.im, d.re - b.re};
            BT_FENCE();
            const bt_complex c = span > 1 ? bt_turned(x[2 * span], circle + 2 * at) : bt_halved(x[2 * span]);
            const bt_complex a = bt_halved(x[0]), even = {a.re + c.re, a.im + c.im}, rest = {a.re - c.re, a.im - c.im};
            x[0].re = even.re + odd.re, x[0].im = even.im + odd.im;
            x[2 * span].re = even.re - odd.re, x[2 * span].im = even.im - odd.im;
            x[span].re = rest.re + cross.re, x[span].im = rest.im + cross.im;
            x[3 * span].re = rest.re - cross.re, x[3 * span].im = rest.im - cross.im;
        }
    }
}

/* Likewise for any radix up to 13. */
BT_KERNEL void bt_any_radix(bt_complex *values, int32_t size, int32_t span, int32_t radix, const int32_t *circle) {
    BT_ROLLED for (int32_t block = 0; block < size / 2; block += span * radix) {
        BT_ROLLED for (int32_t at = 0; at < span; ++at) {
            bt_complex *x = values + block + at, given[13];
            BT_UNROLLED for (int32_t q = 0; q < radix; ++q) given[q] = x[q * span];
            BT_ROLLED for (int32_t k = 0; k < radix; ++k) {
                const int32_t angle = at * (size / (span * radix)) + k * (size / radix);
                bt_complex sum = {0, 0};
                BT_UNROLLED for (int32_t q = 0; q < radix; ++q) {
                    const bt_complex term = bt_turned(given[q], circle + 2 * (q * angle % size));
                    sum.re += term.re, sum.im += term.im;
                }
                x[k * span] = sum;
            }
        }
    }
}

/* Of one bin of the real signal: its largest projection on four directions. */
BT_KERNEL int32_t bt_magnitude(const bt_complex *values, int32_t size, int32_t bin, const int32_t *circle,
                               const uint32_t *directions) {
    const bt_complex own = bt_halved(values[bin < size / 2 ? bin : 0]);
    const bt_complex mirrored = bt_halved(values[bin ? size / 2 - bin : 0]);
    const bt_complex odd = {own.im + mirrored.im, mirrored.re - own.re}, turned = bt_turned(odd, circle + 2 * bin);
    const int32_t re = ((own.re + mirrored.re) >> 1) + turned.re, im = ((own.im - mirrored.im) >> 1) + turned.im;
    const uint32_t first = (uint32_t)(re < 0 ? -re : re), second = (uint32_t)(im < 0 ? -im : im);
    const uint64_t longer = BT_MAX(first, second), shorter = BT_MIN(first, second);
    uint32_t largest = 0;
    BT_UNROLLED for (int32_t i = 0; i < 8; i += 2) {
        const uint32_t projection = (uint32_t)((longer * directions[i] + shorter * directions[i + 1]) >> 32);
        largest = BT_MAX(largest, projection);
    }
    return (int32_t)largest;
}

BT_KERNEL int32_t bt_interpolate(const uint16_t *table, int32_t offset, int32_t bits) {
    const int32_t first = table[offset >> bits];
    return first + (((table[(offset >> bits) + 1] - first) * (offset & ((1 << bits) - 1))) >> bits);
}

/* The logarithm to base 2, with 10 fraction bits. Zero counts as one. */
BT_KERNEL uint16_t bt_level(uint64_t value, const uint16_t *table) {
    int32_t zeros = 0;
    value += !value;
#ifdef __GNUC__
    zeros = __builtin_clzll(value);
#else
    while (!(value << zeros >> 63)) ++zeros;
#endif
    const int32_t fraction = (int32_t)(value << zeros >> 47) & 0xFFFF;
    return (uint16_t)((63 - zeros) * 1024 + ((bt_interpolate(table, fraction, 11) + 16) >> 5));
}

/* The value of a level, rounded down and under 2^31. */
BT_KERNEL int32_t bt_value(int32_t level, const uint16_t *table) {
    level = BT_MAX(BT_MIN(level, 31 * 1024 - 1), -1024);
    return (32768 + bt_interpolate(table, level & 1023, 5)) << 15 >> (30 - (level >> 10));
}
