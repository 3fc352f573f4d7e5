//go:build !linux || !(amd64 || arm64) || nodlopen

package launch

import "errors"

func loadPMIx(int) (broadcast, error) {
	return nil, errors.New("this build cannot load libpmix")
}
