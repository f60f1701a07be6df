/* What board.c needs of a 32-bit RISC-V core. Its clock is the count of instructions. */
#include <stddef.h>

/* The emulator knows a semihosting call by these three instructions, uncompressed and within one page. */
static void semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t a0 __asm__("a0") = operation, a1 __asm__("a1") = argument;
    __asm__ volatile(".balign 16\n .option push\n .option norvc\n slli zero, zero, 0x1f\n ebreak\n srai zero, zero, 7\n"
                     ".option pop" : "+r"(a0) : "r"(a1) : "memory");
}

/* As plain words, since assemblers differ on whether rv32imac has the CSR instructions. */
#define READ_CSR(value, number) __asm__ volatile(".insn i 0x73, 2, %0, zero, " #number " - 4096" : "=r"(value))

static uint64_t now(void) {
    uint32_t high, low, again;
    do {
        READ_CSR(high, 0xB82);
        READ_CSR(low, 0xB02);
        READ_CSR(again, 0xB82);
    } while (high != again);
    return (uint64_t)high << 32 | low;
}

static inline void spin(uint32_t rounds) { __asm__ volatile("1: addi %0, %0, -1\n bnez %0, 1b" : "+r"(rounds)); }

#define READ_STACK_POINTER(pointer) __asm__ volatile("mv %0, sp" : "=r"(pointer))

/* The compiler may call these two, and there is no C library. */
void *memcpy(void *to, const void *from, size_t bytes) {
    while (bytes--) ((volatile char *)to)[bytes] = ((const char *)from)[bytes];
    return to;
}

void *memset(void *to, int byte, size_t bytes) {
    while (bytes--) ((volatile char *)to)[bytes] = (char)byte;
    return to;
}

__attribute__((aligned(4), used)) static void fault(void) { semihost(EXIT, 0); }

__attribute__((used)) static void start(void) { measure(); }

__attribute__((section(".vectors"), naked)) void reset(void) {
    __asm__ volatile("la sp, stack_top\n la t0, fault\n .insn i 0x73, 1, zero, t0, 0x305\n j start");
}
