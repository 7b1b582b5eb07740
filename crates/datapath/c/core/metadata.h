/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Under TP_AFTER_FIRST, XDP leaves its parse of a frame in the metadata before it, for the worker.
 * It does so only if the short cut failed: that is quicker than writing and reading a note.
 * dispatch.h writes it, and ingress.c reads it.
 */
#pragma once

#include <twinpath/function.h>

/* The engines' own, in tp_headers.flags: the frame took the whole parser. */
#define TP_NOT_FAST (1u << 31)

/* Linux 6.1 allows 32 bytes, so the addresses are left to be read from the frame. */
struct tp_metadata {
	u64 mark;
	u64 flow_word;
	u8 rest[sizeof(struct tp_headers) - offsetof(struct tp_headers, l3)];
} TP_WIRE;

_Static_assert(sizeof(struct tp_metadata) == 32, "");
