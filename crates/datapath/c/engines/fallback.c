/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Stands before a chain's head while its configuration waits to be confirmed. Once the time is up,
 * packets go to the chain that ran before, or to Linux if there was none. That needs no process.
 */
#include <twinpath/platform/xdp.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_MAP(tp_chain, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_MAP(tp_previous, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_ARRAY(tp_deadline, u64);

TP_SECTION("xdp") int tp_fallback(struct xdp_md *md)
{
	const u64 *deadline_ns = tp_deadline_at(NULL, 0);

	if (deadline_ns && bpf_ktime_get_coarse_ns() >= tp_load(deadline_ns)) {
		TP_JUMP(md, tp_previous);
		return XDP_PASS;
	}
	TP_JUMP(md, tp_chain);
	return XDP_DROP;
}
