#define W 64
#define MOVE VMOVDQU64
#define XOR VPXORQ
#define BROADCAST VBROADCASTI32X4

#define V0 Z0
#define V1 Z1
#define V2 Z2
#define V3 Z3
#define V4 Z4
#define V5 Z5
#define V6 Z6
#define V7 Z7
#define V8 Z8
#define V9 Z9
#define V10 Z10
#define V11 Z11
#define V12 Z12
#define V13 Z13
#define V14 Z14
#define V15 Z15

#define ADD_BLOCKS \
	VEXTRACTI64X4 $1, Z10, Y13;  \
	VPXOR         Y13, Y10, Y10; \
	VEXTRACTI128  $1, Y10, X13;  \
	VPXOR         X13, X10, X10

#define LOAD_LINE(i, V) MOVE (i*64)(SI), V

#include "loops_amd64.h"

TEXT ·crypt512(SB), NOSPLIT, $0-64
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ dst_base+16(FP), DI
	MOVQ src_base+40(FP), SI
	MOVQ src_len+48(FP), CX
	CRYPT
	RET

TEXT ·hash512(SB), NOSPLIT, $0-40
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ data_base+16(FP), DX
	MOVQ data_len+24(FP), CX
	HASH
	RET

TEXT ·cryptAndHash512(SB), NOSPLIT, $0-88
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ dst_base+16(FP), DI
	MOVQ src_base+40(FP), SI
	MOVQ src_len+48(FP), CX
	MOVQ hashed_base+64(FP), DX
	CRYPT_AND_HASH
	RET

TEXT ·foldCRC512(SB), 0, $512-44
	MOVL crc+0(FP), AX
	MOVQ factors+8(FP), BX
	MOVQ data_base+16(FP), SI
	MOVQ data_len+24(FP), CX
	FOLD_CRC
	MOVL AX, ret+40(FP)
	RET
