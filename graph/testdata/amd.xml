<!-- A made-up AMD host in RCCL's format: 4 GPUs in a ring of 2, 1, 2 and 1 xGMI links, and a 200 Gbit/s NIC on each NUMA node. -->
<system version="2">
  <cpu numaid="0" arch="x86_64" vendor="AuthenticAMD">
    <pci busid="0000:11:00.0" class="0x038000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="0" gcn="gfx90a"><xgmi target="0000:12:00.0" count="2"/><xgmi target="0000:22:00.0" count="1"/></gpu></pci>
    <pci busid="0000:12:00.0" class="0x038000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="1" gcn="gfx90a"><xgmi target="0000:11:00.0" count="2"/><xgmi target="0000:21:00.0" count="1"/></gpu></pci>
    <pci busid="0000:13:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16"><nic><net name="bnxt_re0" dev="0" speed="200000" port="1" gdr="1"/></nic></pci>
  </cpu>
  <cpu numaid="1" arch="x86_64" vendor="AuthenticAMD">
    <pci busid="0000:21:00.0" class="0x038000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="2" gcn="gfx90a"><xgmi target="0000:12:00.0" count="1"/><xgmi target="0000:22:00.0" count="2"/></gpu></pci>
    <pci busid="0000:22:00.0" class="0x038000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="3" gcn="gfx90a"><xgmi target="0000:21:00.0" count="2"/><xgmi target="0000:11:00.0" count="1"/></gpu></pci>
    <pci busid="0000:23:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16"><nic><net name="bnxt_re1" dev="1" speed="200000" port="1" gdr="1"/></nic></pci>
  </cpu>
</system>
