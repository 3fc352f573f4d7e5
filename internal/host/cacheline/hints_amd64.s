#include "textflag.h"

// func Claim(p unsafe.Pointer, bytes int)
TEXT ·Claim(SB), NOSPLIT, $0-16
	MOVQ p+0(FP), AX
	MOVQ bytes+8(FP), CX

next:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	SUBQ $64, CX
	JG   next
	RET

// func Spin(word *atomic.Uint64, level uint64, looks int) bool
TEXT ·Spin(SB), NOSPLIT, $0-25
	MOVQ word+0(FP), AX
	MOVQ level+8(FP), BX
	MOVQ looks+16(FP), CX

again:
	CMPQ (AX), BX
	JCC met
	PAUSE
	DECQ CX
	JG again
	MOVB $0, ret+24(FP)
	RET

met:
	MOVB $1, ret+24(FP)
	RET
