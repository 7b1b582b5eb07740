/* Changes a frame in the way that its UDP port names, and tells the engine nothing. */
#include <twinpath/function.h>

#define VXLAN 4789
#define RENUMBER 1
#define CUT 2

tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	struct tp_udp *udp = tp_data(ctx, headers->l4, sizeof(*udp));

	if (headers->flow.protocol != TP_UDP || headers->flags & TP_LATER_FRAGMENT || !udp)
		return TP_NEXT;
	switch (tp_be16(headers->flow.dport_be)) {
	case VXLAN:
		tp_move_head(ctx, headers->l4 + sizeof(*udp) + 8);
		break;
	case RENUMBER:
		udp->ports_be = (udp->ports_be & 0xffff) | tp_be16(2222) << 16;
		udp->checksum = 0;
		break;
	case CUT:
		tp_trim(ctx, headers->l4);
	}
	return TP_NEXT;
}

TP_FUNCTION(.act = act);
