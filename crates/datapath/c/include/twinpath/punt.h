/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Hands packets and notes to the control code.
 *
 * Both engines write one ring, so packets keep their order when the placement changes. A writer
 * reserves a slot, fills it and publishes it. The reader goes no further than the first slot that
 * is not published, and nobody waits for the reader: a full ring refuses.
 */
#pragma once

#include "function.h"
#include "punt_layout.h"

#define TP_PUNT_TRIES 64

/* Always a constant, so these calls are inlined. */
struct tp_punt_writer {
	struct tp_punt_ring *(*ring)(struct tp_ctx *ctx, u32 zero);
	struct tp_punt_slot *(*slot)(struct tp_ctx *ctx, u32 index);
	void (*wake)(const struct tp_punt_ring *ring);
};

/* Declares the arrays of a ring, and `name`_writer. */
#define TP_PUNT_RING(name)                                                                    \
	TP_ARRAY(name##_ring, struct tp_punt_ring);                                           \
	TP_ARRAY(name##_slots, struct tp_punt_slot);                                          \
	TP_DOORBELL(name##_doorbell, name##_wake);                                            \
	static const struct tp_punt_writer name##_writer = { name##_ring_at, name##_slots_at, \
							     name##_wake }

#ifdef __bpf__
TP_HELPER(ringbuf_output, long, void *map, void *data, u64 size, u64 flags);
#ifdef TP_AT_TC
#define BPF_FUNC_load_bytes BPF_FUNC_skb_load_bytes
#else
#define BPF_FUNC_load_bytes BPF_FUNC_xdp_load_bytes
#endif
TP_HELPER(load_bytes, long, TP_CONTEXT *md, u32 offset, void *to, u32 length);

#define TP_DOORBELL(map, wake)                                                            \
	TP_MAP(map, BPF_MAP_TYPE_RINGBUF, 4);                                             \
	tp_inline void wake(const struct tp_punt_ring *ring)                              \
	{                                                                                 \
		u64 nothing = 0;                                                          \
		bpf_ringbuf_output(&map, &nothing, sizeof(nothing), BPF_RB_FORCE_WAKEUP); \
	}                                                                                 \
	_Static_assert(1, "")

tp_inline void tp_copy_out(struct tp_ctx *ctx, u32 offset, u8 *to, u64 length)
{
	/* The verifier of Linux 6.1 learns a lower bound from an inequality alone. */
	length--;
	tp_opaque(length);
	if (length < TP_PUNT_BYTES)
		bpf_load_bytes(ctx->md, offset, to, length + 1);
}
#else
int eventfd_write(int fd, u64 value);

#define TP_DOORBELL(map, wake)                               \
	tp_inline void wake(const struct tp_punt_ring *ring) \
	{                                                    \
		eventfd_write(ring->eventfd, 1);             \
	}                                                    \
	_Static_assert(1, "")

tp_inline void tp_copy_out(struct tp_ctx *ctx, u32 offset, u8 *to, u64 length)
{
	__builtin_memcpy(to, ctx->start + offset, length);
}
#endif

tp_inline bool tp_punt_reserve(struct tp_punt_ring *ring, u64 *place)
{
#pragma nounroll
	for (u64 i = 0; i < TP_PUNT_TRIES; i++) {
		u64 taken = tp_load_ordered(&ring->taken);

		*place = tp_load(&ring->reserved);
		if (*place - taken >= ring->slots)
			return false;
		if (tp_cas(&ring->reserved, *place, *place + 1) == *place)
			return true;
	}
	return false;
}

/*
 * Sends two words, and `length` bytes of the frame from `offset` on. False if there is no room.
 * Call it from TP_COLD.
 */
tp_inline bool tp_punt(struct tp_ctx *ctx, const struct tp_punt_writer *to, const u64 note[2],
		       u32 offset, u32 length)
{
	struct tp_punt_ring *ring = to->ring(ctx, 0);
	struct tp_punt_slot *slot;
	u64 place;

	if (!ring || length > TP_PUNT_BYTES || offset + length > tp_length(ctx) ||
	    !tp_punt_reserve(ring, &place))
		return false;
	slot = to->slot(ctx, place & (ring->slots - 1));
	if (!slot)
		return false;
	slot->head.note[0] = note[0];
	slot->head.note[1] = note[1];
	slot->head.length = length;
	slot->head.port = ctx->packet->port;
	tp_copy_out(ctx, offset, slot->bytes, length);
	tp_store_release(&slot->head.sequence, place + 1);
	if (tp_cas(&ring->asleep, 1, 0))
		to->wake(ring);
	return true;
}

/* The verdict for a packet whose copy is to be sent in its place. It counts as forwarded. */
tp_inline enum tp_verdict tp_punted(struct tp_ctx *ctx)
{
	tp_headers(ctx)->flags = 0;
	return TP_PUNTED;
}
