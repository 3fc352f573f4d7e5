#include "go_asm.h"
#include "textflag.h"

TEXT ·extendedFeatures(SB), NOSPLIT, $0-4
	MOVL $7, AX
	XORL CX, CX
	CPUID
	MOVL CX, ret+0(FP)
	RET

#define NEXT_KEY(round, constant) \
	VAESKEYGENASSIST $constant, X0, X1; \
	VPSHUFD          $0xff, X1, X1;     \
	VPSLLDQ          $4, X0, X2;        \
	VPXOR            X2, X0, X0;        \
	VPSLLDQ          $8, X0, X2;        \
	VPXOR            X2, X0, X0;        \
	VPXOR            X1, X0, X0;        \
	VMOVDQU          X0, (gcmKey_rounds+16*round)(AX)

TEXT ·expandKey(SB), NOSPLIT, $0-16
	MOVQ    k+0(FP), AX
	MOVQ    key+8(FP), BX
	VMOVDQU (BX), X0
	VMOVDQU X0, gcmKey_rounds(AX)
	NEXT_KEY(1, 0x01)
	NEXT_KEY(2, 0x02)
	NEXT_KEY(3, 0x04)
	NEXT_KEY(4, 0x08)
	NEXT_KEY(5, 0x10)
	NEXT_KEY(6, 0x20)
	NEXT_KEY(7, 0x40)
	NEXT_KEY(8, 0x80)
	NEXT_KEY(9, 0x1b)
	NEXT_KEY(10, 0x36)
	RET
