/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The program that stays on a device, from the first start to the detach. Some drivers reset the NIC
 * whenever its program is swapped, so a new chain is put into the program array instead.
 */
#include <twinpath/platform/xdp.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_MAP(tp_chain, BPF_MAP_TYPE_PROG_ARRAY, 4);

TP_SECTION("xdp") int tp_port(struct xdp_md *md)
{
	TP_JUMP(md, tp_chain);
	return XDP_DROP;
}
