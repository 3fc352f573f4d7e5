package conventions

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"slices"
	"strings"
	"testing"
)

// changesState reports whether an if header does more than declare variables or
// catch an error, as in `if n, err = f(); err != nil`.
func changesState(header ast.Stmt) bool {
	assign, ok := header.(*ast.AssignStmt)
	if !ok {
		return header != nil
	}
	last := strings.ToLower(types.ExprString(assign.Lhs[len(assign.Lhs)-1]))
	catchesError := len(assign.Rhs) == 1 && strings.HasSuffix(last, "err") && !strings.Contains(last, ".")
	return assign.Tok != token.DEFINE && !catchesError
}

// assignsUnrelated reports whether three or more values are assigned together,
// unless the statement only permutes them.
func assignsUnrelated(assign *ast.AssignStmt) bool {
	return len(assign.Rhs) >= 3 && !slices.Equal(sortedText(assign.Lhs), sortedText(assign.Rhs))
}

func sortedText(exprs []ast.Expr) (texts []string) {
	for _, e := range exprs {
		texts = append(texts, types.ExprString(e))
	}
	slices.Sort(texts)
	return texts
}

// offences lists what breaks the two rules in a file, or in source if it is not nil.
func offences(t *testing.T, path string, source any) (found []string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, path, source, parser.ParseComments|parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	if ast.IsGenerated(file) {
		return nil
	}
	report := func(node ast.Node, text string) {
		found = append(found, fmt.Sprintf("%s:%d: %s", strings.TrimPrefix(path, root+"/"), files.Position(node.Pos()).Line, text))
	}
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.IfStmt:
			if changesState(node.Init) {
				report(node, "the if header changes state; give that a line of its own")
			}
		case *ast.AssignStmt:
			if assignsUnrelated(node) {
				report(node, "three or more values are assigned together; give each a line")
			}
		}
	}
	return found
}

func TestOneEffectALine(t *testing.T) {
	for _, path := range goFiles(t) {
		for _, offence := range offences(t, path, nil) {
			t.Error(offence)
		}
	}
}

func TestWhatCountsAsAnOffence(t *testing.T) {
	for statement, want := range map[string]int{
		"if x++; x > 1 {}":                1,
		"if s.f = g(); s.f > 1 {}":        1,
		"if s.err = g(); s.err != nil {}": 1,
		"if g(); x > 1 {}":                1,
		"a, b, c := x, y, z":              1,
		"if n, err = g(); err != nil {}":  0,
		"if x := g(); x > 1 {}":           0,
		"a, b, c = g()":                   0,
		"a, b, c = b, c, a":               0,
	} {
		if got := offences(t, "example.go", "package p; func f() { "+statement+" }"); len(got) != want {
			t.Errorf("%s: got %q, want %d offences", statement, got, want)
		}
	}
}
