static inline int32_t clamp(int64_t x, int32_t low, int32_t high) {
    return x < low ? low : x > high ? high : (int32_t)x;
}

/* The product of two 31-bit fractions, rounded half up. */
static inline int32_t high_product(int32_t a, int32_t b) {
    return (int32_t)(((int64_t)a * b + (INT32_C(1) << 30)) >> 31);
}

static inline int32_t shift_half_away(int32_t x, int bits) {
    const int32_t mask = (int32_t)((UINT32_C(1) << bits) - 1);
    return (x >> bits) + ((x & mask) > (mask >> 1) + (x < 0));
}

static inline int64_t shift_half_up(int64_t x, int bits) {
    return (x + ((INT64_C(1) << bits) >> 1)) >> bits;
}

/* Rounded after the multiplication and again after the shift, as in TFLite Micro. */
static inline int32_t scale_twice(int32_t x, int32_t multiplier, int exponent) {
    const int32_t product = high_product((int32_t)((uint32_t)x << (exponent > 0 ? exponent : 0)), multiplier);
    return shift_half_away(product, exponent > 0 ? 0 : -exponent);
}

static inline int64_t scale_once(int64_t x, int32_t multiplier, int shift) {
    const int64_t limit = INT64_C(1) << 31;
    return shift_half_up((shift ? x : x < -limit ? -limit : x > limit ? limit : x) * multiplier, shift);
}

/* From the table entry `first` towards the next, by the last bits of `offset`. */
static inline int32_t between(int32_t first, int32_t next, uint32_t offset, int bits) {
    return (int32_t)(first + shift_half_up(((int64_t)next - first) * (offset & ((UINT32_C(1) << bits) - 1)), bits));
}

static inline int bit_length(uint32_t x) {
    int length = 0;
    for (; x; x >>= 1) {
        ++length;
    }
    return length;
}

/* 1 / (1 + x) for a 31-bit fraction, by three Newton steps from 48/17 - 32/17 * (1 + x) / 2. */
static inline int32_t reciprocal(int32_t x) {
    const int32_t half = (int32_t)(((int64_t)x + INT32_MAX + 1) >> 1);
    int32_t guess = 1515870810 + high_product(half, -1010580540);
    for (int step = 0; step < 3; ++step) {
        guess += 4 * high_product(guess, (INT32_C(1) << 29) - high_product(half, guess));
    }
    return clamp(2 * (int64_t)guess, INT32_MIN, INT32_MAX);
}

/* 2^20 / sqrt(x) for x from 1 to 2^16, by five Newton steps with three integer bits. */
static inline int32_t reciprocal_root(int32_t x) {
    const int pairs = (31 - bit_length((uint32_t)x)) / 2 - 1;
    const int32_t half = (x << 2 * pairs) >> 2;
    int32_t guess = INT32_C(1) << 28;
    for (int step = 0; step < 5; ++step) {
        const int32_t cube = clamp(64 * (int64_t)high_product(high_product(guess, guess), guess), INT32_MIN, INT32_MAX);
        guess = 8 * (high_product(INT32_C(3) << 27, guess) - high_product(half, cube));
    }
    return x > 1 ? (int32_t)shift_half_up(high_product(guess, 1518500250), 22 - pairs) : INT32_C(1) << 20;
}

/* With five integer bits, from x >= 1 with twelve: a power of the root of two, and a rational function of the rest. */
static inline int32_t logarithm(int32_t x) {
    const int length = bit_length((uint32_t)x), shorter = bit_length((uint32_t)high_product(x, 1518500250));
    const int32_t first = clamp(2 * (int64_t)high_product(x << (31 - length), 1518500250), 0, INT32_MAX);
    const int32_t rest = clamp((int64_t)x << (31 - shorter), 0, first), offset = 2 * (rest - 1805811301);
    const int32_t quarters = 4 * length - 79 > 4 * shorter - 77 ? 4 * length - 79 : 4 * shorter - 77;
    const int32_t mean = (int32_t)(((int64_t)rest + 1805811302) >> 1), square = high_product(offset, offset);
    const int32_t above = high_product(offset, rest) + high_product(high_product(offset, square), 117049297);
    const int32_t factor = 1057819769 + offset + high_product(127690142, square);
    const int32_t below = high_product(mean, factor) + high_product(638450708, offset);
    const int32_t fraction = high_product(shift_half_away(above, 6), reciprocal(below));
    return 2 * (high_product(quarters * (INT32_C(1) << 23), 1488522236) + fraction);
}

/* The sigmoid or tanh as a 15-bit fraction, from 256 entries of the sigmoid's upper half. One is 3 * 4096 in `x`. */
static inline int32_t gate_activation(const uint16_t *table, int32_t x, int is_tanh) {
    const int shift = is_tanh ? 8 : 9;
    const int32_t size = x < 0 ? -x : x, at = size >> shift;
    int32_t value = is_tanh ? INT32_C(0xFFFF) << 8 : INT32_C(0x7FFF) << 10;
    if (at < 255) {
        value = ((int32_t)table[at] << shift) + (size - (at << shift)) * (table[at + 1] - table[at]);
    }
    value = x < 0 ? (INT32_C(1) << (16 + shift)) - 1 - value : value;
    return is_tanh ? ((value + 128) >> 8) - 32768 : (value + 512) >> 10;
}
