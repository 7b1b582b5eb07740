/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * On the way out of a driver that puts a header of its own before each frame, as virtio-net does.
 *
 * To send a frame from a queue that has a zero-copy socket, Linux copies it to the very start of a
 * page, and such a driver then drops it. The sender cannot pad the frame, as the padding would count
 * against the MTU. So this moves it along its page.
 */
#include <twinpath/platform/xdp.h>

/* virtio-net's longest header has 24 bytes. */
#define TP_ROOM 32
#define TP_PIECE 256
#define TP_PAGE 4096

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(xdp_load_bytes, long, struct xdp_md *md, u32 offset, void *to, u32 length);
TP_HELPER(xdp_store_bytes, long, struct xdp_md *md, u32 offset, const void *from, u32 length);

TP_SECTION("xdp/devmap") int tp_make_headroom(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	u64 left = tp_length(&ctx);
	u8 piece[TP_PIECE] = {};

	if (tp_move_head(&ctx, -TP_ROOM))
		return tp_move_head(&ctx, TP_ROOM) ? XDP_PASS : XDP_DROP;
	if (bpf_xdp_adjust_tail(md, TP_ROOM))
		return XDP_DROP;
	for (int round = 0; round < TP_PAGE / TP_PIECE; round++) {
		/* From 1 to TP_PIECE, in a form whose bounds the verifier can see. */
		u64 length = (left - 1) % TP_PIECE;

		tp_opaque(length);
		length++;
		left -= length;
		if (bpf_xdp_load_bytes(md, left, piece, length) ||
		    bpf_xdp_store_bytes(md, left + TP_ROOM, piece, length))
			break;
		if (!left)
			return tp_move_head(&ctx, TP_ROOM) ? XDP_PASS : XDP_DROP;
	}
	return XDP_DROP;
}
