package mesh

// OnClose has Close call f, and wait for it. The node must not be closed yet.
func (n *Node) OnClose(f func()) {
	n.spawn(func() {
		<-n.ctx.Done()
		f()
	})
}
