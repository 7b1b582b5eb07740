/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* On a TAP device's ingress: makes what the user engine writes there arrive at the real port. */
#include <twinpath/platform/xdp.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

const volatile u32 tp_ifindex TP_SECTION(".rodata.settings");

TP_SECTION("tc") int tp_reinject(struct __sk_buff *skb)
{
	return bpf_redirect(tp_ifindex, BPF_F_INGRESS);
}
