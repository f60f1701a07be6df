#include "core.h"

/* Copy a constant number of bytes. */
BT_KERNEL void bt_copy(int8_t *to, const int8_t *from, int32_t bytes) {
#if BT_HELIUM
    BT_REPEAT(bytes / 16, 4, bt_put_next_vector(&to, bt_next_vector(&from)));
    if (bytes % 16) {
        const mve_pred16_t rest = bt_first_bytes(bytes % 16);
        vstrbq_p_s8(to, vldrbq_z_s8(from, rest), rest);
    }
#elif BT_DSP
    BT_REPEAT(bytes / 4, 8, (bt_put_word(to, bt_get_word(from)), to += 4, from += 4));
    BT_REPEAT(bytes % 4, 4, *to++ = *from++);
#else
    BT_REPEAT(bytes, 8, *to++ = *from++);
#endif
}

/* Copy between 1 and `most` bytes, a multiple of `unit`. */
BT_KERNEL void bt_copy_some(int8_t *to, const int8_t *from, int32_t bytes, int32_t unit, int32_t most) {
#if BT_HELIUM
    if (unit % 16) {
        for (; most > 16 && bytes > 16; bytes -= 16) bt_put_next_vector(&to, bt_next_vector(&from));
        const mve_pred16_t rest = vctp8q((uint32_t)bytes);
        vstrbq_p_s8(to, vldrbq_z_s8(from, rest), rest);
        return;
    }
#endif
    (void)most;
    BT_ROLLED for (const int8_t *end = from + bytes; from != end; to += unit, from += unit) bt_copy(to, from, unit);
}

/* Set a constant number of bytes. */
BT_KERNEL void bt_fill(int8_t *to, int32_t byte, int32_t bytes) {
#if BT_HELIUM
    int8x16_t vector;
    __asm__ volatile("vdup.8 %q0, %1" : "=w"(vector) : "r"(byte)); /* here, and not kept in a register for long */
    BT_REPEAT(bytes / 16, 4, bt_put_next_vector(&to, vector));
    if (bytes % 16) vstrbq_p_s8(to, vector, bt_first_bytes(bytes % 16));
#elif BT_DSP
    int32_t word = (int32_t)((uint8_t)byte * 0x01010101u);
    BT_PIN(word); /* or the loop becomes a call of memset */
    BT_REPEAT(bytes / 4, 8, (bt_put_word(to, word), to += 4));
    BT_REPEAT(bytes % 4, 4, *to++ = (int8_t)word);
#else
    BT_REPEAT(bytes, 8, *to++ = (int8_t)byte);
#endif
}

#if BT_DSP && !BT_HELIUM
/* Both pointers are aligned. */
BT_KERNEL void bt_unpack_word(int8_t **to, const int8_t **from) {
    int32_t both;
    BT_NEXT_WORD(both, *from);
    const int32_t low = __qsub8(both & 0x0F0F0F0F, 0x08080808), high = __qsub8((both >> 4) & 0x0F0F0F0F, 0x08080808);
    __asm__ volatile("strd %1, %2, [%0], #8" : "+r"(*to) : "r"(low), "r"(high) : "memory");
}
#endif

/* Make `bytes` weights from half as many bytes, whose nibbles hold the weights plus 8. Each chunk of the source, a
   vector with Helium and four bytes without, gives its low nibbles and then its high ones. */
BT_KERNEL void bt_unpack(int8_t *to, const int8_t *from, int32_t bytes) {
#if BT_HELIUM
    BT_ROLLED for (const int8_t *end = to + bytes; to != end;) {
        const uint8x16_t both = vreinterpretq_u8_s8(bt_next_vector(&from));
        bt_put_next_vector(&to, vsubq_n_s8(vreinterpretq_s8_u8(vandq_u8(both, vdupq_n_u8(15))), 8));
        bt_put_next_vector(&to, vsubq_n_s8(vreinterpretq_s8_u8(vshrq_n_u8(both, 4)), 8));
    }
#elif BT_DSP
    BT_REPEAT(bytes / 8, 8, bt_unpack_word(&to, &from));
#else
    for (const int8_t *end = to + bytes; to != end; to += 8, from += 4) {
        BT_UNROLLED for (int32_t i = 0; i < 4; ++i) {
            to[i] = (int8_t)(((uint8_t)from[i] & 15) - 8);
            to[i + 4] = (int8_t)(((uint8_t)from[i] >> 4) - 8);
        }
    }
#endif
}
