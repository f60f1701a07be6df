#include "patch.h"

/* What convolutions and fully connected layers share. Weights come in blocks of filters, and patches are padded to
   a whole number of steps, with weights of zero.

   With Helium, a step has a vector's worth of weights for each filter in turn. Without, it has four halfwords for each
   pair of filters, with the first filter in the low byte. Bytes come in the order 0, 2, 1, 3, as SXTB16 widens them. */
#define BT_PADDED(layer) BT_ROUND_UP(BT_PATCH_BYTES(layer) / (layer)->size, BT_HELIUM ? 16 : 4)
#define BT_ORDER(layer, i) ((layer)->size == 1 ? (i) % 2 * 2 + (i) / 2 : (i))

/* The weights of the next `filters`, which are unpacked into `spare` if need be. */
BT_KERNEL const int8_t *bt_next_block(const bt_layer *layer, const int8_t **weights, int32_t filters, int8_t *spare) {
    const int8_t *block = *weights;
    *weights += filters * BT_PADDED(layer) >> layer->nibbles;
    if (layer->nibbles) bt_unpack(spare, block, filters * BT_PADDED(layer));
    return layer->nibbles ? spare : block;
}

/* Eight sums, in the only registers where Helium can keep them. Left to itself, GCC moves them about and then spills
   some. No function may be called while they are in use. */
#define BT_DECLARE_SUMS                                                                              \
    register int32_t s0 __asm__("r0"), s1 __asm__("r2"), s2 __asm__("r4"), s3 __asm__("r6");        \
    register int32_t s4 __asm__("r8"), s5 __asm__("r10"), s6 __asm__("r12"), s7 __asm__("lr")

#if BT_HELIUM
BT_KERNEL int8x16_t bt_next_weights(const bt_layer *layer, const int8_t **weights) {
    return layer->size == 1 ? bt_next_vector(weights) : vreinterpretq_s8_s16(bt_next_widened(weights));
}

/* Add the products of two vectors to a sum, or if they are the `first`, start it with them. */
#define BT_DOT(sum, values, weights, first)                                                      \
    do {                                                                                         \
        if ((first) && layer->size == 1) {                                                       \
            __asm__ volatile("vmlav.s8 %0, %q1, %q2" : "=r"(sum) : "w"(values), "w"(weights));   \
        } else if (first) {                                                                      \
            __asm__ volatile("vmlav.s16 %0, %q1, %q2" : "=r"(sum) : "w"(values), "w"(weights));  \
        } else if (layer->size == 1) {                                                           \
            __asm__ volatile("vmlava.s8 %0, %q1, %q2" : "+r"(sum) : "w"(values), "w"(weights));  \
        } else {                                                                                 \
            __asm__ volatile("vmlava.s16 %0, %q1, %q2" : "+r"(sum) : "w"(values), "w"(weights)); \
        }                                                                                        \
    } while (0)

/* Sums wait in memory for bt_finish, where all filters of a pixel follow each other. */
#define BT_SUMS(layer) BT_ROUND_UP((layer)->filters, 8)

BT_KERNEL void bt_finish_eight(const bt_layer *layer, int8_t *y, const int32_t *waiting, const int32_t **entry,
                               int32_t pixels, int32_t count) {
    const int32x4_t even_bias = bt_next_four(entry), odd_bias = bt_next_four(entry);
    const bt_factors even = bt_next_factors(layer, entry), odd = bt_next_factors(layer, entry);
    BT_UNROLLED for (int32_t pixel = 0; pixel < pixels; ++pixel) {
        const int32_t *sums = waiting + pixel * BT_SUMS(layer);
        register int32x4_t first __asm__("q0"), second __asm__("q1"); /* GCC's vld2q goes through the stack */
        __asm__ volatile("vld20.32 {q0, q1}, [%2]\n\tvld21.32 {q0, q1}, [%2]\n\t"
                         "vadd.i32 q0, q0, %q3\n\tvadd.i32 q1, q1, %q4"
                         : "=&w"(first), "=&w"(second) : "r"(sums), "w"(even_bias), "w"(odd_bias) : "memory");
        const int32x4_t even_codes = bt_rescale(layer, first, even), odd_codes = bt_rescale(layer, second, odd);
        bt_put_eight(layer, y + pixel * layer->out_channels * layer->size, even_codes, odd_codes, count);
    }
}

BT_KERNEL void bt_finish(const bt_layer *layer, int8_t *y, const int32_t *waiting, const int32_t *channels,
                         int32_t pixels) {
    BT_ROLLED for (int32_t left = layer->filters / 8; left; --left, waiting += 8, y += 8 * layer->size) {
        bt_finish_eight(layer, y, waiting, &channels, pixels, 8);
    }
    if (layer->filters % 8) bt_finish_eight(layer, y, waiting, &channels, pixels, layer->filters % 8);
}

#elif BT_DSP
#define BT_DOT(sum, values, weights) __asm__ volatile("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(values), "r"(weights))

/* If the layer is `paired`, the second filter's weights need no widening: the word as it is gives 256 times its
   products plus the first filter's, and the two are told apart once the sums are complete. */
BT_KERNEL int32_t bt_second_weights(const bt_layer *layer, int32_t word) {
    return layer->paired ? word : bt_odd_bytes(word);
}

BT_KERNEL int32_t bt_second_bias(const bt_layer *layer, const int32_t *entry) {
    const int32_t bias = entry[BT_ENTRY(layer)];
    return layer->paired ? (int32_t)((uint32_t)bias * 256 + (uint32_t)entry[0]) : bias;
}

BT_KERNEL int32_t bt_second_sum(const bt_layer *layer, int32_t first, int32_t second) {
    return layer->paired ? (int32_t)((uint32_t)second - (uint32_t)first) >> 8 : second;
}

#else
BT_KERNEL int32_t bt_weight(const bt_layer *layer, const int8_t *halfword, int32_t second) {
    return bt_get_byte(halfword + second) + (second && layer->paired ? (uint8_t)halfword[0] >> 7 : 0);
}
#endif
