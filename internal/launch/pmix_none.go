//go:build !linux || weft_static

package launch

import "errors"

func loadPMIx(int) (broadcast, error) {
	return nil, errors.New("this build cannot load libpmix")
}
