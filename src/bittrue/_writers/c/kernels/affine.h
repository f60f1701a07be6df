#include "core.h"

/* An addition or a requantization of bytes, as (first * a + second * b + offset) >> shift. The numbers were checked
   against the exact operation on every pair of inputs. The shift is at least 16. */
typedef struct {
    int32_t first, second, offset, shift, low, high;
} bt_affine_form;

BT_KERNEL void bt_affine_one(const bt_affine_form *form, int8_t **y, const int8_t **a, const int8_t **b,
                             int32_t first, int32_t second, int32_t offset) {
    int32_t sum = *(*a)++ * first + offset;
    BT_PIN(sum);
    if (form->second) sum += *(*b)++ * second;
    *(*y)++ = (int8_t)bt_clamp(sum >> form->shift, form->low, form->high);
}

#if BT_HELIUM
BT_KERNEL void bt_affine_four(const bt_affine_form *form, int8_t *y, const int8_t *a, const int8_t *b) {
    int32x4_t sums = vmlasq_n_s32(vldrbq_s32(a), vdupq_n_s32(form->first), form->offset);
    if (form->second) sums = vmlaq_n_s32(sums, vldrbq_s32(b), form->second);
    int16x8_t codes = vreinterpretq_s16_s32(vshlq_r_s32(sums, -form->shift));
    if (form->low > -128) codes = vmaxq_s16(codes, vdupq_n_s16((int16_t)form->low));
    if (form->high < 127) codes = vminq_s16(codes, vdupq_n_s16((int16_t)form->high));
    vstrbq_s32(y, vreinterpretq_s32_s8(vqmovnbq_s16(vreinterpretq_s8_s16(codes), codes)));
}
#endif

BT_KERNEL void bt_affine(const bt_affine_form *form, int8_t *y, const int8_t *a, const int8_t *b, int32_t count) {
    int32_t first = form->first, second = form->second, offset = form->offset;
    BT_PIN(first); /* or the compiler spells the products out as shifts and additions */
    BT_PIN(second);
    BT_PIN(offset);
#if BT_HELIUM
    BT_REPEAT(count / 4, 4, (bt_affine_four(form, y, a, b), y += 4, a += 4, b += 4));
    count %= 4;
#endif
    BT_REPEAT(count, 8, bt_affine_one(form, &y, &a, &b, first, second, offset));
}
