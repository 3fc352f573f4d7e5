<!-- A made-up PCIe host: 4 GPUs with no NVLink, two of them behind a switch, and one 50 Gbit/s NIC with no RDMA. -->
<system version="1">
  <cpu numaid="0" arch="x86_64" vendor="AuthenticAMD">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:11:00.0" class="0x030000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="0" sm="89"/></pci>
      <pci busid="0000:12:00.0" class="0x030000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="1" sm="89"/></pci>
    </pci>
  </cpu>
  <cpu numaid="1" arch="x86_64" vendor="AuthenticAMD">
    <pci busid="0000:21:00.0" class="0x030000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="2" sm="89"/></pci>
    <pci busid="0000:22:00.0" class="0x030000" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="3" sm="89"/></pci>
    <pci busid="0000:23:00.0" class="0x020000" link_speed="16.0 GT/s PCIe" link_width="8"><nic><net name="eth0" dev="0" speed="50000"/></nic></pci>
  </cpu>
</system>
