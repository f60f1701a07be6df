/* What board.c needs of a Cortex-M. Its clock is the SysTick timer. */
#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CONFIGURATION REGISTER(0xE000ED14)
#define COPROCESSORS REGISTER(0xE000ED88)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)

static volatile uint32_t wraps;

static void semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static uint64_t now(void) {
    uint32_t high, low;
    do high = wraps, low = -SYSTICK_VALUE & 0xFFFFFF; while (high != wraps);
    return (uint64_t)high << 24 | low;
}

static inline void spin(uint32_t rounds) {
    __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(rounds) : : "cc");
}

#define READ_STACK_POINTER(pointer) __asm__ volatile("mov %0, sp" : "=r"(pointer))

void reset(void) {
#ifdef __ARM_FP
    COPROCESSORS |= 0xFu << 20; /* turn on the FPU, and with it Helium */
    __asm__ volatile("dsb\n isb");
#endif
#ifndef __ARM_FEATURE_UNALIGNED
    CONFIGURATION |= 8; /* a larger core stands in, and must trap unaligned accesses too */
#endif
    SYSTICK_RELOAD = 0xFFFFFF;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 7;
    measure();
}

static void fault(void) { semihost(EXIT, 0); }

static void tick(void) { ++wraps; }

__attribute__((section(".vectors"), used)) static const void *const vectors[16] = {
    &stack_top, reset, fault, fault, [15] = tick};
