package main

import (
	"errors"
	"fmt"
	"go/types"
	"path/filepath"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

const module = "github.com/weftccl/weft"

func compareGo(oldRoot, newRoot string) error {
	before, oldErr := load(oldRoot)
	after, newErr := load(newRoot)
	if err := errors.Join(oldErr, newErr); err != nil {
		return err
	}
	var breaks []error
	for _, change := range apidiff.ModuleChanges(before, after).Changes {
		if !change.Compatible {
			breaks = append(breaks, errors.New(change.Message))
		}
	}
	return errors.Join(breaks...)
}

// load returns the packages that users can import. It looks from weftprom, which
// sees them all, whether or not it is a module of its own.
func load(root string) (*apidiff.Module, error) {
	config := &packages.Config{Dir: filepath.Join(root, "weftprom"), Mode: packages.NeedName | packages.NeedTypes}
	loaded, err := packages.Load(config, module, module+"/graph/...", module+"/transport/...", module+"/weftprom")
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(loaded) > 0 || len(loaded) == 0 {
		return nil, fmt.Errorf("cannot load the packages in %s", root)
	}
	api := &apidiff.Module{Path: module}
	for _, p := range loaded {
		if !isInternal(p.Types) {
			adoptAliases(p.Types)
			api.Packages = append(api.Packages, p.Types)
		}
	}
	return api, nil
}

func isInternal(p *types.Package) bool {
	return p != nil && strings.Contains(p.Path()+"/", "/internal/")
}

// adoptAliases treats each internal type that p exports by an alias as declared
// in p. apidiff then compares its fields and methods, not the path of its package.
func adoptAliases(p *types.Package) {
	for _, name := range p.Scope().Names() {
		alias, ok := p.Scope().Lookup(name).(*types.TypeName)
		if !ok || !alias.Exported() {
			continue
		}
		if target, ok := types.Unalias(alias.Type()).(*types.Named); ok && isInternal(target.Obj().Pkg()) {
			*target.Obj() = *types.NewTypeName(alias.Pos(), p, name, target)
		}
	}
}
