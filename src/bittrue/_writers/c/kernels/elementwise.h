#include "core.h"

/* TFLite's arithmetic on four values at once, for additions, products and rectifiers. */
#if BT_HELIUM
BT_KERNEL int32x4_t bt_get_four(const void *from, int32_t size, int32_t zero_point) {
    const int32x4_t codes = size == 1 ? vldrbq_s32((const int8_t *)from) : vldrhq_s32((const int16_t *)from);
    return zero_point ? vsubq_n_s32(codes, zero_point) : codes;
}

/* As scale_twice, with a multiplier that is not INT32_MIN. */
BT_KERNEL int32x4_t bt_scale_four(int32x4_t values, int32_t multiplier, int32_t left, int32_t right) {
    values = vqrdmulhq_n_s32(left ? vshlq_r_s32(values, left) : values, multiplier);
    if (!right) return values;
    __asm__("vqdmlah.s32 %q0, %q0, %1" : "+w"(values) : "r"(1)); /* takes 1 from the negative ones */
    return vrshlq_n_s32(values, -right);
}

BT_KERNEL void bt_put_four_codes(void *to, int32_t size, int32x4_t values, int32_t zero_point, int32_t low,
                                 int32_t high) {
    values = vminq_s32(vmaxq_s32(values, vdupq_n_s32(low - zero_point)), vdupq_n_s32(high - zero_point));
    if (zero_point) values = vaddq_n_s32(values, zero_point);
    size == 1 ? vstrbq_s32((int8_t *)to, values) : vstrhq_s32((int16_t *)to, values);
}
#endif
