/* The compiler's own macros choose the instruction set. Any other compiler or core, and -O0, gets plain C99. */
#if !defined(BT_PORTABLE) && defined(__OPTIMIZE__) && (__GNUC__ + 0 >= 10 || defined(__clang__)) && \
    __ARM_ARCH_PROFILE + 0 == 'M' && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_BIG_ENDIAN)
#include <arm_acle.h>
#define BT_DSP 1
#else
#define BT_DSP 0
#endif

#if BT_DSP && defined(__ARM_FEATURE_MVE)
#include <arm_mve.h>
#define BT_HELIUM 1
#else
#define BT_HELIUM 0
#endif

/* A kernel is inlined into each layer's function, where its sizes are constants and its branches fold away.
   With AddressSanitizer's checks in every copy, GCC would take ten times as long. */
#if defined(__OPTIMIZE__) && (__GNUC__ + 0 >= 8 || defined(__clang__)) && (BT_DSP || !defined(__SANITIZE_ADDRESS__))
#define BT_KERNEL static inline __attribute__((always_inline, no_instrument_function, unused))
#define BT_UNROLLED _Pragma("GCC unroll 16")
#define BT_ROLLED _Pragma("GCC unroll 1")
#else
#ifdef __GNUC__
#define BT_KERNEL static inline __attribute__((unused))
#else
#define BT_KERNEL static inline
#endif
#define BT_UNROLLED
#define BT_ROLLED
#endif

/* BT_FENCE keeps the compiler from moving loads ahead, for which a Cortex-M has too few registers. BT_PIN also has
   a value computed by then, and hides where it came from. */
#if defined(__GNUC__) && defined(__thumb__)
#define BT_FENCE() __asm__ volatile("" ::: "memory")
#define BT_PIN(value) __asm__ volatile("" : "+r"(value))
#else
#define BT_FENCE() (void)0
#define BT_PIN(value) (void)0
#endif

/* The smallest cores keep four sums in high registers, which are good for little else. */
#if defined(__GNUC__) && defined(__OPTIMIZE__) && defined(__thumb__) && !defined(__thumb2__)
#define BT_DECLARE_FOUR_SUMS \
    register int32_t s0 __asm__("r8"), s1 __asm__("r10"), s2 __asm__("r11"), s3 __asm__("r12")
#define BT_ADD(sum, term) __asm__ volatile("add %0, %1" : "+r"(sum) : "l"(term) : "memory")
#else
#define BT_DECLARE_FOUR_SUMS int32_t s0, s1, s2, s3
#define BT_ADD(sum, term) do { (sum) += (term); BT_PIN(sum); } while (0)
#endif

/* Do `step` `count` times, in a loop whose body has `unroll` of them. */
#define BT_REPEAT(count, unroll, step)                                     \
    do {                                                                   \
        const int32_t each_ = (unroll), extra_ = (count) % each_;          \
        BT_UNROLLED for (int32_t i_ = 0; i_ < extra_; ++i_) step;          \
        BT_ROLLED for (int32_t left_ = (count) / each_; left_; --left_) {  \
            BT_UNROLLED for (int32_t i_ = 0; i_ < each_; ++i_) step;       \
        }                                                                  \
    } while (0)

#define BT_MIN(a, b) ((a) < (b) ? (a) : (b))
#define BT_MAX(a, b) ((a) > (b) ? (a) : (b))
#define BT_ROUND_UP(count, unit) (((count) + (unit) - 1) / (unit) * (unit))

/* The smallest cores have no signed load at a constant offset, and would spend a register on it. */
BT_KERNEL int32_t bt_get_byte(const int8_t *from) {
#if defined(__GNUC__) && defined(__thumb__) && !defined(__thumb2__)
    uint32_t byte = *(const volatile uint8_t *)from;
    __asm__("" : "+l"(byte));
    return (int8_t)byte;
#else
    return *from;
#endif
}

/* Kernels address tensors in bytes. `size` is that of one value: 1 or 2. */
BT_KERNEL int32_t bt_get(const int8_t *from, int32_t at, int32_t size) {
    return size == 1 ? bt_get_byte(from + at) : ((const int16_t *)(const void *)from)[at];
}

BT_KERNEL void bt_put(int8_t *to, int32_t at, int32_t size, int32_t value) {
    if (size == 1) {
        to[at] = (int8_t)value;
    } else {
        ((int16_t *)(void *)to)[at] = (int16_t)value;
    }
}

BT_KERNEL int32_t bt_clamp(int32_t x, int32_t low, int32_t high) {
#if BT_DSP
    if (low == -128 && high == 127) return __ssat(x, 8);
    if (low == 0 && high == 127) return (int32_t)__usat(x, 7);
    if (low == -32768 && high == 32767) return __ssat(x, 16);
    if (low == 0 && high == 32767) return (int32_t)__usat(x, 15);
#endif
    return x < low ? low : x > high ? high : x;
}

#if BT_DSP
/* Words at any alignment. Under -mno-unaligned-access they go byte by byte: memcpy would then be a real call, which
   overwrites the registers that hold a layer's sums. */
#ifdef __ARM_FEATURE_UNALIGNED
BT_KERNEL int32_t bt_get_word(const int8_t *from) {
    int32_t word;
    __builtin_memcpy(&word, from, 4);
    return word;
}

BT_KERNEL void bt_put_word(int8_t *to, int32_t word) {
    __builtin_memcpy(to, &word, 4);
}
#else
BT_KERNEL int32_t bt_get_word(const int8_t *from) {
    const volatile uint8_t *bytes = (const volatile uint8_t *)from;
    uint32_t word = 0;
    BT_UNROLLED for (int32_t i = 0; i < 4; ++i) word |= (uint32_t)bytes[i] << 8 * i;
    return (int32_t)word;
}

BT_KERNEL void bt_put_word(int8_t *to, int32_t word) {
    volatile uint8_t *bytes = (volatile uint8_t *)to;
    BT_UNROLLED for (int32_t i = 0; i < 4; ++i) bytes[i] = (uint8_t)((uint32_t)word >> 8 * i);
}
#endif

/* ACLE has no intrinsics for the next four, and GCC does not find them. The loads are aligned, and advance `from`. */
#define BT_NEXT_WORD(word, from) __asm__ volatile("ldr %0, [%1], #4" : "=r"(word), "+r"(from) : : "memory")
#define BT_NEXT_WORDS(first, second, from) \
    __asm__ volatile("ldrd %0, %1, [%2], #8" : "=r"(first), "=r"(second), "+r"(from) : : "memory")

/* Bytes 1 and 3 as halfwords, as __sxtb16 and __sxtab16 give bytes 0 and 2. */
BT_KERNEL int32_t bt_odd_bytes(int32_t word) {
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));
    return word;
}

BT_KERNEL int32_t bt_add_odd_bytes(int32_t halves, int32_t word) {
    __asm__("sxtab16 %0, %1, %2, ror #8" : "=r"(word) : "r"(halves), "r"(word));
    return word;
}
#endif

#if BT_HELIUM
/* One instruction that overwrites its first operand. With intrinsics, GCC takes a new register and then spills. */
#define BT_IN_PLACE(instruction, vector, other) __asm__ volatile(instruction : "+w"(vector) : "w"(other))

/* A predicate for that many bytes. It is hidden from the compiler, since GCC 12 gets constant ones wrong. */
BT_KERNEL mve_pred16_t bt_first_bytes(int32_t count) {
    uint32_t mask = (1u << count) - 1;
    __asm__("" : "+r"(mask));
    return (mve_pred16_t)mask;
}

BT_KERNEL int8x16_t bt_next_vector(const int8_t **from) {
    int8x16_t vector;
    __asm__ volatile("vldrb.8 %q0, [%1], #16" : "=w"(vector), "+r"(*from) : : "memory");
    return vector;
}

/* Eight bytes, as halfwords. */
BT_KERNEL int16x8_t bt_next_widened(const int8_t **from) {
    int16x8_t vector;
    __asm__ volatile("vldrb.s16 %q0, [%1], #8" : "=w"(vector), "+l"(*from) : : "memory");
    return vector;
}

BT_KERNEL void bt_put_next_vector(int8_t **to, int8x16_t vector) {
    __asm__ volatile("vstrb.8 %q1, [%0], #16" : "+r"(*to) : "w"(vector) : "memory");
}
#endif
