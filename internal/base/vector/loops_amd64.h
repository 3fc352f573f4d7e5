// The loops, for either width. The file that includes this defines:
//
//	W                     the bytes in a vector
//	V0 to V15             the registers
//	MOVE, XOR, BROADCAST  the instructions whose names depend on the width
//	ADD_BLOCKS            which adds the blocks of V10 into X10, and clears the rest
//	LOAD_LINE(i, V)       which gives V what the i-th 64 bytes at SI add to a CRC
//
// AX is the gcmKey, BX the gcmState, DI dst, SI src, DX what is hashed, and CX the bytes left.
// V0 to V7 hold a group, V8 a round key and V9 the next counters. V10 to V12 hold the high,
// middle and low parts of the products, and V15 the order that reverses a block. V13 and V14 are scratch.
// No branch and no address depends on a key or on the data.

#include "go_asm.h"
#include "textflag.h"

DATA reverse<>+0(SB)/8, $0x08090a0b0c0d0e0f
DATA reverse<>+8(SB)/8, $0x0001020304050607
GLOBL reverse<>(SB), RODATA|NOPTR, $16

// POLYVAL's polynomial, less its two ends.
DATA polynomial<>+0(SB)/8, $0xc200000000000000
GLOBL polynomial<>(SB), RODATA|NOPTR, $16

// Each block's place in a vector.
DATA places<>+16(SB)/8, $1
DATA places<>+32(SB)/8, $2
DATA places<>+48(SB)/8, $3
GLOBL places<>(SB), RODATA|NOPTR, $64

// The blocks in a vector.
DATA stride<>+0(SB)/8, $(W/16)
GLOBL stride<>(SB), RODATA|NOPTR, $16

// The processor's own prefetching stops at the end of each page.
#define AHEAD 2048

#define EACH(F) F(0, V0); F(1, V1); F(2, V2); F(3, V3); F(4, V4); F(5, V5); F(6, V6); F(7, V7)

#define LOAD_COUNTERS \
	BROADCAST gcmState_counter(BX), V9; \
	VPADDD    places<>(SB), V9, V9

#define COUNT(i, V) \
	VPSHUFB V15, V9, V;  \
	VPADDD  V13, V9, V9; \
	XOR     V8, V, V

#define FIRST_ROUND \
	BROADCAST gcmKey_rounds(AX), V8; \
	BROADCAST stride<>(SB), V13;     \
	EACH(COUNT)

#define ENCRYPT(i, V) VAESENC V8, V, V

#define ROUND(n) \
	BROADCAST (gcmKey_rounds+16*n)(AX), V8; \
	EACH(ENCRYPT)

#define STORE(i, V) \
	PREFETCHT0  (AHEAD+i*W)(SI); \
	VAESENCLAST V8, V, V;        \
	XOR         (i*W)(SI), V, V; \
	MOVE        V, (i*W)(DI)

#define LAST_ROUND \
	BROADCAST (gcmKey_rounds+160)(AX), V8; \
	EACH(STORE);                           \
	ADDQ $(8*W), SI;                       \
	ADDQ $(8*W), DI

// FIRST_PRODUCT takes the hash so far in V10.
#define FIRST_PRODUCT \
	MOVE       (DX), V13;                            \
	VPSHUFB    V15, V13, V13;                        \
	XOR        V10, V13, V13;                        \
	VPCLMULQDQ $0x11, gcmKey_powers(AX), V13, V10;   \
	VPCLMULQDQ $0x00, gcmKey_powers(AX), V13, V12;   \
	VPSHUFD    $0x4e, V13, V14;                      \
	XOR        V14, V13, V13;                        \
	VPCLMULQDQ $0x00, gcmKey_folded(AX), V13, V11

#define PRODUCT(i) \
	MOVE       (i*W)(DX), V13;                           \
	VPSHUFB    V15, V13, V13;                            \
	VPCLMULQDQ $0x11, (gcmKey_powers+i*W)(AX), V13, V14; \
	XOR        V14, V10, V10;                            \
	VPCLMULQDQ $0x00, (gcmKey_powers+i*W)(AX), V13, V14; \
	XOR        V14, V12, V12;                            \
	VPSHUFD    $0x4e, V13, V14;                          \
	XOR        V14, V13, V13;                            \
	VPCLMULQDQ $0x00, (gcmKey_folded+i*W)(AX), V13, V14; \
	XOR        V14, V11, V11

// CARRY is one step of Montgomery's reduction, by the polynomial in V13.
#define CARRY(from, to) \
	VPCLMULQDQ $0x00, V13, from, V14; \
	VPSHUFD    $0x4e, from, from;     \
	XOR        from, to, to;          \
	XOR        V14, to, to

// REDUCE leaves the hash so far in V10.
#define REDUCE \
	BROADCAST polynomial<>(SB), V13; \
	XOR       V10, V11, V11;         \
	XOR       V12, V11, V11;         \
	CARRY(V12, V11);                 \
	CARRY(V11, V10);                 \
	ADD_BLOCKS;                      \
	ADDQ $(8*W), DX

#define WHILE_BYTES_LEFT \
	BROADCAST reverse<>(SB), V15; \
loop:                             \
	SUBQ $(8*W), CX;              \
	JLT  done

#define END \
	JMP loop; \
done:         \
	VZEROUPPER

#define CRYPT \
	LOAD_COUNTERS;                                    \
	WHILE_BYTES_LEFT;                                 \
	FIRST_ROUND;                                      \
	ROUND(1); ROUND(2); ROUND(3); ROUND(4); ROUND(5); \
	ROUND(6); ROUND(7); ROUND(8); ROUND(9);           \
	LAST_ROUND;                                       \
	END;                                              \
	VMOVDQU X9, gcmState_counter(BX)

#define HASH \
	VMOVDQU gcmState_hash(BX), X10;                 \
	WHILE_BYTES_LEFT;                               \
	FIRST_PRODUCT;                                  \
	PRODUCT(1); PRODUCT(2); PRODUCT(3); PRODUCT(4); \
	PRODUCT(5); PRODUCT(6); PRODUCT(7);             \
	REDUCE;                                         \
	END;                                            \
	VMOVDQU X10, gcmState_hash(BX)

// The two use different execution ports, so they take turns.
#define CRYPT_AND_HASH \
	LOAD_COUNTERS;                    \
	VMOVDQU gcmState_hash(BX), X10;   \
	WHILE_BYTES_LEFT;                 \
	FIRST_ROUND;                      \
	ROUND(1); FIRST_PRODUCT;          \
	ROUND(2); PRODUCT(1);             \
	ROUND(3); PRODUCT(2);             \
	ROUND(4); PRODUCT(3);             \
	ROUND(5); PRODUCT(4);             \
	ROUND(6); PRODUCT(5);             \
	ROUND(7); PRODUCT(6);             \
	ROUND(8); PRODUCT(7);             \
	ROUND(9); REDUCE;                 \
	LAST_ROUND;                       \
	END;                              \
	VMOVDQU X9, gcmState_counter(BX); \
	VMOVDQU X10, gcmState_hash(BX)

#define FOLD(i, V) \
	PREFETCHT0 (AHEAD+i*64)(SI);  \
	LOAD_LINE(i, V14);            \
	VPCLMULQDQ $0x00, V8, V, V13; \
	VPCLMULQDQ $0x11, V8, V, V;   \
	XOR        V14, V13, V13;     \
	XOR        V13, V, V

#define SAVE(i, V) \
	MOVE V13, (i*64)(SP); \
	MOVE V, (i*64+64-W)(SP)

// FOLD_CRC folds each eight lines of 64 bytes into the next, which leaves eight, on the stack,
// with the CRC of them all. AX is the CRC, before and after, and BX points to the factors.
#define FOLD_CRC \
	BROADCAST (BX), V8;      \
	EACH(LOAD_LINE);         \
	VMOVD     AX, X13;       \
	XOR       V13, V0, V0;   \
	JMP       next;          \
fold:                        \
	EACH(FOLD);              \
next:                        \
	ADDQ   $512, SI;         \
	SUBQ   $512, CX;         \
	JGT    fold;             \
	XOR    V13, V13, V13;    \
	EACH(SAVE);              \
	VZEROUPPER;              \
	XORL   AX, AX;           \
word:                        \
	CRC32Q (SP)(CX*8), AX;   \
	INCQ   CX;               \
	CMPQ   CX, $64;          \
	JLT    word
