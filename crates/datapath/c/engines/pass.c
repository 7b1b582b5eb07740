/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Leaves every packet to Linux, from when a start attaches to a device until its chain is ready. */
#include <twinpath/platform/xdp.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_SECTION("xdp") int tp_pass(struct xdp_md *md)
{
	return XDP_PASS;
}
