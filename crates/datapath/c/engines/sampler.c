/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* At TC egress: notes, for a sample of what Linux sends, the flow and the CPU that sent it. */
#include <linux/pkt_cls.h>

#include <twinpath/hash.h>
#include <twinpath/platform/xdp.h>
#include <twinpath/wire.h>

#include "../core/sampler_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(get_prandom_u32, u32, void);
TP_HELPER(map_push_elem, long, void *map, const void *value, u64 flags);
TP_HELPER(skb_load_bytes, long, struct __sk_buff *skb, u32 offset, void *to, u32 length);

struct {
	int (*type)[BPF_MAP_TYPE_QUEUE];
	int (*value_size)[sizeof(struct tp_flow_sample)];
	int (*max_entries)[TP_FLOW_SAMPLES];
} tp_samples TP_SECTION(".maps");

tp_inline bool read_flow(struct __sk_buff *skb, struct tp_flow *flow)
{
	u32 l4 = sizeof(struct tp_eth), ports_be;
	u8 protocol, family, data_offset;

	if (skb->protocol == tp_be16(TP_ETH_IPV4)) {
		struct tp_ipv4 ip;

		if (bpf_skb_load_bytes(skb, l4, &ip, sizeof(ip)) ||
		    ip.fragment_be & tp_be16(TP_IPV4_OFFSET))
			return false;
		flow->src.word[0] = ip.src_be;
		flow->dst.word[0] = ip.dst_be;
		l4 += (ip.version_length & 0xf) * 4;
		protocol = ip.protocol;
		family = 4;
	} else if (skb->protocol == tp_be16(TP_ETH_IPV6)) {
		struct tp_ipv6 ip;

		if (bpf_skb_load_bytes(skb, l4, &ip, sizeof(ip)))
			return false;
		flow->src = (struct tp_addr){ { ip.src_be[0], ip.src_be[1] } };
		flow->dst = (struct tp_addr){ { ip.dst_be[0], ip.dst_be[1] } };
		l4 += sizeof(ip);
		protocol = ip.next;
		family = 6;
	} else {
		return false;
	}

	if (protocol == TP_TCP) {
		/* A segment without data comes from the CPU that receives, not the application's. */
		if (bpf_skb_load_bytes(skb, l4 + offsetof(struct tp_tcp, data_offset), &data_offset,
				       1) ||
		    skb->len <= l4 + (data_offset >> 4) * 4)
			return false;
	} else if (protocol != TP_UDP) {
		return false;
	}
	if (bpf_skb_load_bytes(skb, l4, &ports_be, sizeof(ports_be)))
		return false;
	flow->word = tp_flow_word(ports_be, protocol, family, 0, true);
	return true;
}

TP_SECTION("tc") int tp_sample(struct __sk_buff *skb)
{
	if (tp_likely(bpf_get_prandom_u32() % TP_FLOW_SAMPLE_EVERY))
		return TC_ACT_UNSPEC;

	struct tp_flow_sample sample = { .cpu = bpf_get_smp_processor_id() };

	/* A full queue gives up its oldest. */
	if (read_flow(skb, &sample.flow))
		bpf_map_push_elem(&tp_samples, &sample, BPF_EXIST);
	return TC_ACT_UNSPEC;
}
