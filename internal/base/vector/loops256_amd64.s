#define W 32
#define MOVE VMOVDQU
#define XOR VPXOR
#define BROADCAST VBROADCASTI128

#define V0 Y0
#define V1 Y1
#define V2 Y2
#define V3 Y3
#define V4 Y4
#define V5 Y5
#define V6 Y6
#define V7 Y7
#define V8 Y8
#define V9 Y9
#define V10 Y10
#define V11 Y11
#define V12 Y12
#define V13 Y13
#define V14 Y14
#define V15 Y15

#define ADD_BLOCKS \
	VEXTRACTI128  $1, Y10, X13;  \
	VPXOR         X13, X10, X10

// Multiplying is no faster at this width than the CRC32 instruction, so that takes the first half
// of each line, on ports of its own. Its result, from AX on, is added to the second half.
#define LOAD_LINE(i, V) \
	CRC32Q (i*64)(SI), AX;    \
	CRC32Q (i*64+8)(SI), AX;  \
	CRC32Q (i*64+16)(SI), AX; \
	CRC32Q (i*64+24)(SI), AX; \
	VMOVD  AX, X13;           \
	XORL   AX, AX;            \
	XOR    (i*64+32)(SI), V13, V

#include "loops_amd64.h"

TEXT ·crypt256(SB), NOSPLIT, $0-64
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ dst_base+16(FP), DI
	MOVQ src_base+40(FP), SI
	MOVQ src_len+48(FP), CX
	CRYPT
	RET

TEXT ·hash256(SB), NOSPLIT, $0-40
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ data_base+16(FP), DX
	MOVQ data_len+24(FP), CX
	HASH
	RET

TEXT ·cryptAndHash256(SB), NOSPLIT, $0-88
	MOVQ k+0(FP), AX
	MOVQ s+8(FP), BX
	MOVQ dst_base+16(FP), DI
	MOVQ src_base+40(FP), SI
	MOVQ src_len+48(FP), CX
	MOVQ hashed_base+64(FP), DX
	CRYPT_AND_HASH
	RET

TEXT ·foldCRC256(SB), 0, $512-44
	MOVL crc+0(FP), AX
	MOVQ factors+8(FP), BX
	MOVQ data_base+16(FP), SI
	MOVQ data_len+24(FP), CX
	FOLD_CRC
	MOVL AX, ret+40(FP)
	RET
