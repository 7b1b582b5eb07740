/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What twinpath is measured against: a firewall, a router and a balancer as plain XDP programs on
 * BPF_MAP_TYPE_HASH and bpf_fib_lookup(). They do the least that the job takes, on IPv4 only, and
 * keep no totals. The block list is on BPF_MAP_TYPE_LPM_TRIE, and for IPv6.
 */
#include <twinpath/platform/xdp.h>
#include <twinpath/wire.h>

#include "bench_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(map_update_elem, long, void *map, const void *key, const void *value, u64 flags);
TP_HELPER(fib_lookup, long, struct xdp_md *md, struct bpf_fib_lookup *query, int size, u32 flags);

#define INET 2

/* The loader replaces these with maps of its own. */
TP_MAP(rules, BPF_MAP_TYPE_HASH, 4);
TP_MAP(sessions, BPF_MAP_TYPE_HASH, 4);
TP_MAP(services, BPF_MAP_TYPE_HASH, 4);

struct parsed {
	struct tp_eth *eth;
	struct tp_ipv4 *ip;
	struct tp_udp *l4;
	void *end;
	struct baseline_key key;
};

tp_inline bool parse(struct xdp_md *md, struct parsed *out)
{
	void *end = (void *)(long)md->data_end;
	struct tp_eth *eth = (void *)(long)md->data;
	void *at = eth + 1;
	struct tp_ipv4 *ip;
	struct tp_udp *l4;
	u16 type_be;

	if (at > end)
		return false;
	type_be = eth->type_be;
#pragma unroll
	for (int i = 0; i < 2; i++) {
		struct tp_vlan *vlan = at;

		if (type_be != tp_be16(TP_ETH_VLAN) && type_be != tp_be16(TP_ETH_QINQ))
			break;
		at = vlan + 1;
		if (at > end)
			return false;
		type_be = vlan->type_be;
	}
	ip = at;
	if (type_be != tp_be16(TP_ETH_IPV4) || (void *)(ip + 1) > end)
		return false;
	l4 = at + (ip->version_length & 0xf) * 4;
	if ((void *)(l4 + 1) > end || ip->fragment_be & tp_be16(TP_IPV4_OFFSET))
		return false;
	if (ip->protocol != TP_TCP && ip->protocol != TP_UDP)
		return false;
	*out = (struct parsed){
		eth, ip, l4, end, { ip->src_be, ip->dst_be, l4->ports_be, ip->protocol }
	};
	return true;
}

TP_SECTION("xdp") int firewall(struct xdp_md *md)
{
	struct baseline_rule *rule;
	struct baseline_key key;
	struct parsed packet;

	if (!parse(md, &packet))
		return XDP_PASS;
	key = packet.key;
	rule = bpf_map_lookup_elem(&rules, &key);
	if (!rule)
		return XDP_PASS;
	tp_add(&rule->hits, 1);
	return rule->drops ? XDP_DROP : XDP_PASS;
}

TP_SECTION("xdp") int block_list(struct xdp_md *md)
{
	struct tp_eth *eth = (void *)(long)md->data;
	struct baseline_prefix key = { .length = 128 };
	u8 *ip = (u8 *)(eth + 1);
	struct baseline_rule *rule;

	if (ip + sizeof(struct tp_ipv6) > (u8 *)(long)md->data_end ||
	    eth->type_be != tp_be16(TP_ETH_IPV6))
		return XDP_PASS;
	__builtin_memcpy(key.address, ((struct tp_ipv6 *)ip)->src_be, sizeof(key.address));
	rule = bpf_map_lookup_elem(&rules, &key);
	if (!rule)
		return XDP_PASS;
	tp_add(&rule->hits, 1);
	return XDP_DROP;
}

tp_inline u32 swap_ports(u32 ports)
{
	return (ports << 16) | (ports >> 16);
}

tp_inline bool open_session(const struct baseline_key *key, struct baseline_session *forward)
{
	struct baseline_key other = { 0, key->dst_be, key->ports_be & 0xffff0000, key->protocol };
	const struct baseline_service *service = bpf_map_lookup_elem(&services, &other);
	struct baseline_session reverse = { key->dst_be, key->src_be, swap_ports(key->ports_be),
					    0 };
	u32 choice;

	if (!service || !service->backends)
		return false;
	choice = ((key->src_be ^ key->ports_be) * 0x9e3779b1 >> 16) % service->backends;
	forward->src_be = key->src_be;
	forward->dst_be = tp_be32(service->first_backend + choice);
	forward->ports_be = (key->ports_be & 0xffff) | service->port_be << 16;
	other = (struct baseline_key){ forward->dst_be, key->src_be, swap_ports(forward->ports_be),
				       key->protocol };
	return !bpf_map_update_elem(&sessions, &other, &reverse, BPF_ANY) &&
	       !bpf_map_update_elem(&sessions, key, forward, BPF_ANY);
}

tp_inline u16 adjust(u16 checksum, u64 change)
{
	u64 sum = (u16)~checksum + change;

	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

tp_inline int forward(struct xdp_md *md, const struct parsed *packet)
{
	struct tp_ipv4 *ip = packet->ip;
	struct bpf_fib_lookup query = { .family = INET,
					.tot_len = tp_be16(ip->length_be),
					.ifindex = md->ingress_ifindex,
					.ipv4_src = ip->src_be,
					.ipv4_dst = ip->dst_be };

	if (ip->ttl <= 1 || bpf_fib_lookup(md, &query, sizeof(query), 0))
		return XDP_PASS;
	ip->ttl--;
	ip->checksum = adjust(ip->checksum, 0xfffe);
	packet->eth->dst = *(struct tp_mac *)query.dmac;
	packet->eth->src = *(struct tp_mac *)query.smac;
	return bpf_redirect(query.ifindex, 0);
}

TP_SECTION("xdp") int router(struct xdp_md *md)
{
	struct parsed packet;

	return parse(md, &packet) ? forward(md, &packet) : XDP_PASS;
}

TP_SECTION("xdp") int balancer(struct xdp_md *md)
{
	struct baseline_session *to, opened = {};
	struct baseline_key key;
	struct parsed packet;
	struct tp_tcp *tcp;
	u64 change;
	u32 now;

	if (!parse(md, &packet))
		return XDP_PASS;
	key = packet.key;
	to = bpf_map_lookup_elem(&sessions, &key);
	if (!to) {
		if (!open_session(&key, &opened))
			return XDP_PASS;
		to = &opened;
	}
	tp_opaque(to);
	now = bpf_ktime_get_coarse_ns() >> 30;
	if (to->seen != now)
		to->seen = now;

	change = (u64)~key.src_be + to->src_be + ~key.dst_be + to->dst_be;
	packet.ip->src_be = to->src_be;
	packet.ip->dst_be = to->dst_be;
	packet.ip->checksum = adjust(packet.ip->checksum, change);
	change += (u64)~key.ports_be + to->ports_be;
	packet.l4->ports_be = to->ports_be;
	tcp = (void *)packet.l4;
	if (key.protocol == TP_UDP && packet.l4->checksum)
		packet.l4->checksum = adjust(packet.l4->checksum, change) ?: 0xffff;
	else if (key.protocol == TP_TCP && (void *)(tcp + 1) <= packet.end)
		tcp->checksum = adjust(tcp->checksum, change);
	return forward(md, &packet);
}
