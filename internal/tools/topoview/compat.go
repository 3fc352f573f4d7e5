package topoview

import "github.com/weftccl/weft/internal/tools/svg"

// Until planview calls package svg.
type (
	Canvas = svg.Canvas
	Style  = svg.Style
)

const Ink, Grey = svg.Ink, svg.Grey

var TextWidth = svg.TextWidth
